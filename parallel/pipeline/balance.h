#pragma once

#include <muster/layers.h>

// Where a pipeline is cut. Each function gives the place of each stage's first layer, and then the
// number of layers.
namespace muster::pp {

using Cuts = std::vector<std::size_t>;

/// The layers that a stage may consist of: those that cost something, if any does.
int max_stages(const std::vector<Layer>& layers);

/// Makes the dearest stage as cheap as it can be. There must be no more than `max_stages`.
Cuts balanced_cuts(const std::vector<Layer>& layers, int stages);

/// Throws unless the names are those of layers after the first, in order.
Cuts named_cuts(const std::vector<Layer>& layers, const std::vector<std::string>& names);

}  // namespace muster::pp

#pragma once

#include <muster/fsdp_units.h>

#include <string>
#include <vector>

#include "base/settings.h"
#include "core/model/named_tensors.h"

namespace muster::fsdp {

/// Puts each parameter, but those of ignored modules, in exactly one unit; a tied one goes with its
/// first name. The root unit comes last, and may be empty.
std::vector<FsdpUnit> plan_units(const torch::nn::Module& model, const Settings& settings);

/// Whether a unit has nothing but the experts of a mixture, to go by its parameters' names.
bool has_experts(const std::vector<FsdpUnit>& units, const core::NamedTensors& model);

}  // namespace muster::fsdp

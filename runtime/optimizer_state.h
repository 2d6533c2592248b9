#pragma once

#include <torch/optim/optimizer.h>

namespace muster::detail {

/// The bytes of an optimizer's state on this rank. Empty if it is of a kind that is not known.
std::optional<std::size_t> state_bytes(const torch::optim::Optimizer& optimizer);

}  // namespace muster::detail

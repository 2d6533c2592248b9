#pragma once

#include <torch/nn/module.h>

#include <vector>

namespace muster::core {

/// A registered parameter whose member was assigned another tensor, so that nothing uses it.
struct AssignedTie {
  at::Tensor orphan;
  at::Tensor replacement;
};

/// After `head->weight = table->weight`, LibTorch's registry still has the old tensor. This
/// registers the member in its place, for each of LibTorch's own modules in the model and their
/// subclasses. Those of other types have members that cannot be seen.
std::vector<AssignedTie> adopt_assigned_ties(const torch::nn::Module& model);

}  // namespace muster::core

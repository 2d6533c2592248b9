#pragma once

#include <torch/optim/optimizer.h>

#include <memory>

// Which accelerator trains what, for calls that come from LibTorch's objects and name none.
namespace muster::detail {

class Training;
struct OptimizerRecord;

/// For as long as `training` lives, or until `forget_owner`.
void note_owner(const std::shared_ptr<Training>& training, const at::Tensor& tensor);
/// The same, and only while the optimizer has a handle.
void note_owner(const std::shared_ptr<Training>& training,
                const std::shared_ptr<OptimizerRecord>& prepared);
void forget_owner(const Training& training);
void forget_owner(const at::Tensor& tensor);

/// Null unless it is a prepared parameter, or the shard of one.
std::shared_ptr<Training> owner_of(const at::Tensor& tensor);
/// Whether its model has been prepared or dispatched.
bool is_placed(const at::Tensor& parameter);
/// That of the first of its tensors that has one.
std::shared_ptr<Training> owner_of(const torch::optim::Optimizer& optimizer);

// Any optimizer of the process lists its tensors here when it is given them, until an accelerator
// has met it. So one that is only ever called past Muster is still known to be there.
void note_listed(const std::vector<at::Tensor>& tensors);
void note_met(const std::vector<at::Tensor>& tensors);
bool has_unmet_optimizer(const at::Tensor& tensor);

}  // namespace muster::detail

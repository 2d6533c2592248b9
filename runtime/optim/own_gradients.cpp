#include "runtime/optim/own_gradients.h"

#include "runtime/optim/own_call.h"

namespace muster::detail {
namespace {

/// FSDP keeps gradients back from their shards on one rank too.
bool has_nothing_to_share(const PreparedModels& models) {
  return models.process_group().size() == 1 && models.holder_groups().empty();
}

}  // namespace

OwnGradients::OwnGradients(const PreparedModels& models, std::function<void(bool)> share)
    : models_(models),
      share_(std::move(share)),
      watcher_([this](const at::TensorBase& tensor) { before_data(tensor); }) {}

void OwnGradients::note_shared(bool by_pass) {
  if (has_nothing_to_share(models_)) return;
  std::vector<core::Stamp> stamps;
  for (const PreparedModels::Listing& model : models_.catalogue()) {
    for (const at::Tensor& parameter : model.named_tensors.parameters) {
      stamps.emplace_back(parameter.grad());
    }
  }
  shared_ = std::move(stamps);
  has_pass_ |= by_pass;
  is_waiting_ = by_pass;
}

void OwnGradients::note_used() {
  note_shared(/*by_pass=*/false);
  has_pass_ = false;
  is_waiting_ = true;
}

// One rank alone may read what all have changed in place after a pass, so that starts nothing.
bool OwnGradients::has_own() const {
  std::size_t index = 0;
  for (const PreparedModels::Listing& model : models_.catalogue()) {
    for (const at::Tensor& parameter : model.named_tensors.parameters) {
      const at::Tensor& gradient = parameter.grad();
      const core::Stamp stamp = index < shared_.size() ? shared_[index] : core::Stamp();
      ++index;
      if (!gradient.defined() || stamp.matches(gradient)) continue;
      if (!has_pass_ || stamp.writes_to(gradient) == 0) return true;
    }
  }
  return false;
}

void OwnGradients::before_data(const at::TensorBase& tensor) {
  if (!is_waiting_ || OwnCall::is_active() || has_nothing_to_share(models_)) return;
  const bool is_gradient = std::ranges::any_of(models_.catalogue(), [&](const auto& model) {
    return std::ranges::any_of(model.named_tensors.parameters, [&](const at::Tensor& parameter) {
      return parameter.grad().is_same(tensor);
    });
  });
  if (!is_gradient) return;
  is_waiting_ = false;
  share_(has_own());
}

}  // namespace muster::detail

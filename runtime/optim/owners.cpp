#include "runtime/optim/owners.h"

#include <mutex>
#include <unordered_map>

#include "core/layout/sliced_storage.h"
#include "core/quant/quantized.h"
#include "core/tensor/init/pending.h"
#include "runtime/optim/records.h"

namespace muster::detail {
namespace {

struct Owners {
  struct Entry {
    std::weak_ptr<Training> training;
    const Training* address;
  };

  std::mutex mutex;
  std::unordered_map<const void*, Entry> by_tensor;
  /// By the address of its groups, which its handles share.
  std::unordered_map<const void*, std::pair<std::weak_ptr<OptimizerRecord>, Entry>> by_optimizer;
  /// The weak pointers keep addresses from being used again.
  std::unordered_map<const void*,
                     c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>>
      listed;

  static Owners& all() {
    static auto* const owners = new Owners;
    return *owners;
  }
};

}  // namespace

void note_owner(const std::shared_ptr<Training>& training, const at::Tensor& tensor) {
  Owners& owners = Owners::all();
  const std::scoped_lock lock(owners.mutex);
  owners.by_tensor[tensor.unsafeGetTensorImpl()] = {training, training.get()};
}

void note_owner(const std::shared_ptr<Training>& training,
                const std::shared_ptr<OptimizerRecord>& prepared) {
  Owners& owners = Owners::all();
  const std::scoped_lock lock(owners.mutex);
  owners.by_optimizer[&prepared->optimizer.param_groups()] = {prepared, {training, training.get()}};
}

void forget_owner(const Training& training) {
  Owners& owners = Owners::all();
  const std::scoped_lock lock(owners.mutex);
  std::erase_if(owners.by_optimizer,
                [&](const auto& entry) { return entry.second.second.address == &training; });
  std::erase_if(owners.by_tensor,
                [&](const auto& entry) { return entry.second.address == &training; });
}

void forget_owner(const at::Tensor& tensor) {
  Owners& owners = Owners::all();
  const std::scoped_lock lock(owners.mutex);
  owners.by_tensor.erase(tensor.unsafeGetTensorImpl());
}

std::shared_ptr<Training> owner_of(const at::Tensor& tensor) {
  Owners& owners = Owners::all();
  const std::scoped_lock lock(owners.mutex);
  const auto found = owners.by_tensor.find(tensor.unsafeGetTensorImpl());
  return found == owners.by_tensor.end() ? nullptr : found->second.training.lock();
}

bool is_placed(const at::Tensor& parameter) {
  const at::Tensor stored = core::Quantized::stored_form(parameter);
  return owner_of(parameter) || core::SlicedStorage::of(stored) ||
         (core::provider_of(stored) && !core::Pending::of(stored));
}

std::shared_ptr<Training> owner_of(const torch::optim::Optimizer& optimizer) {
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      if (auto training = owner_of(tensor)) return training;
    }
  }
  // The tensors of a prepared list may all have been replaced.
  Owners& owners = Owners::all();
  const std::scoped_lock lock(owners.mutex);
  const auto found = owners.by_optimizer.find(&optimizer.param_groups());
  if (found == owners.by_optimizer.end() || found->second.first.expired()) return nullptr;
  return found->second.second.training.lock();
}

void note_listed(const std::vector<at::Tensor>& tensors) {
  Owners& owners = Owners::all();
  const std::scoped_lock lock(owners.mutex);
  std::erase_if(owners.listed, [](const auto& entry) { return entry.second.expired(); });
  for (const at::Tensor& tensor : tensors) {
    owners.listed.try_emplace(tensor.unsafeGetTensorImpl(), tensor.getIntrusivePtr());
  }
}

void note_met(const std::vector<at::Tensor>& tensors) {
  Owners& owners = Owners::all();
  const std::scoped_lock lock(owners.mutex);
  for (const at::Tensor& tensor : tensors) owners.listed.erase(tensor.unsafeGetTensorImpl());
}

bool has_unmet_optimizer(const at::Tensor& tensor) {
  Owners& owners = Owners::all();
  const std::scoped_lock lock(owners.mutex);
  return owners.listed.contains(tensor.unsafeGetTensorImpl());
}

}  // namespace muster::detail

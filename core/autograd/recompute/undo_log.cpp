#include "core/autograd/recompute/undo_log.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <ranges>

#include "core/tensor/storage.h"

namespace muster::core {

at::Tensor locked(const WeakTensor& tensor) { return at::TensorBase(tensor.lock()); }

void UndoLog::note(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || !tensor.has_storage() || tensor.is_nested() ||
      tensor.is_quantized() || tensor.is_meta() || tensor.is_inference()) {
    return;
  }
  note_contents(tensor.storage(), tensor.scalar_type());
  note_identity(tensor);
  // A change to a view becomes part of its base's history.
  if (tensor.is_view()) note_identity(at::Tensor(tensor._base()));
}

void UndoLog::note_all_of(const UndoLog& other) {
  for (const auto& [key, contents] : other.contents_) {
    const c10::Storage storage(contents.storage.lock());
    if (storage) note_contents(storage, contents.values.scalar_type());
  }
  for (const Identity& identity : other.identities_) {
    if (const at::Tensor tensor = locked(identity.tensor); tensor.defined()) note_identity(tensor);
  }
}

void UndoLog::note_contents(const c10::Storage& storage, at::ScalarType dtype) {
  if (covers(storage.unsafeGetStorageImpl())) return;
  const auto count = static_cast<std::int64_t>(storage.nbytes() / c10::elementSize(dtype));
  contents_.emplace(
      storage.unsafeGetStorageImpl(),
      Contents{storage.getWeakStorageImpl(), make_view(storage, {count}, {1}, 0, dtype).clone()});
}

void UndoLog::note_identity(const at::Tensor& tensor) {
  const auto is_it = [&](const Identity& known) {
    return known.tensor._unsafe_get_target() == tensor.unsafeGetTensorImpl();
  };
  if (std::ranges::any_of(identities_, is_it)) return;
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  torch::autograd::Edge edge;
  if (!tensor.is_view()) edge = {tensor.grad_fn(), static_cast<std::uint32_t>(tensor.output_nr())};
  identities_.push_back({WeakTensor(tensor.getIntrusivePtr()), tensor.variable_data(), counter,
                         counter.current_version(), std::move(edge)});
}

void UndoLog::restore_values() {
  forget_dead();
  for (const auto& [key, contents] : contents_) {
    const at::Tensor& values = contents.values;
    make_view(c10::Storage(contents.storage.lock()), values.sizes(), {1}, 0, values.scalar_type())
        .copy_(values);
  }
  for (const Identity& identity : identities_) {
    const at::Tensor tensor = locked(identity.tensor);
    const at::Tensor& data = identity.data;
    if (!is_on(tensor, data.storage()) || tensor.sizes() != data.sizes() ||
        tensor.strides() != data.strides() || tensor.storage_offset() != data.storage_offset()) {
      tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
    }
  }
}

void UndoLog::restore_history() const {
  // Views share a counter, whose earliest note must win.
  for (const Identity& identity : identities_ | std::views::reverse) {
    c10::VariableVersion(identity.counter).set_version(identity.version);
    const at::Tensor tensor = locked(identity.tensor);
    if (tensor.defined() && !tensor.is_view() && tensor.grad_fn() != identity.edge.function) {
      torch::autograd::impl::set_gradient_edge(tensor, identity.edge);
    }
  }
}

void UndoLog::forget_dead() {
  std::erase_if(identities_, [](const Identity& identity) { return identity.tensor.expired(); });
  std::erase_if(contents_, [](const auto& entry) { return entry.second.storage.expired(); });
}

}  // namespace muster::core

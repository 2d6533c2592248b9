#include "core/autograd/recompute/replaced_state.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <unordered_set>

#include "core/autograd/recompute/undo_log.h"

namespace muster::core {

std::shared_ptr<StoredTensors> StoredTensors::of_this_thread() {
  thread_local const auto stored = std::make_shared<StoredTensors>();
  return stored;
}

StoredTensors::Call StoredTensors::new_call() {
  const std::scoped_lock lock(mutex_);
  return ++calls_;
}

void StoredTensors::add(const std::vector<MadeTensor>& made, Call call) {
  const std::scoped_lock lock(mutex_);
  for (const MadeTensor& each : made) entries_.push_back({each, call});
  std::erase_if(entries_, [](const Entry& entry) { return entry.made.tensor.expired(); });
}

std::vector<StoredTensors::Entry> StoredTensors::entries() {
  const std::scoped_lock lock(mutex_);
  return entries_;
}

Assignments::Assignments(StoredTensors& stored, StoredTensors::Call call)
    : stored_(stored), call_(call), of_others_(stored.entries()) {
  // A nested block's tensors are listed for the block round it too.
  std::unordered_set<const void*> own;
  for (const StoredTensors::Entry& entry : of_others_) {
    at::Tensor tensor = locked(entry.made.tensor);
    if (!tensor.defined()) continue;
    const c10::TensorImpl* key = tensor.unsafeGetTensorImpl();
    const std::size_t holders = tensor.use_count();
    held_.try_emplace(key, Held{std::move(tensor), holders});
    if (entry.call == call) own.insert(key);
  }
  std::erase_if(of_others_, [&](const StoredTensors::Entry& entry) {
    return own.contains(entry.made.tensor._unsafe_get_target());
  });
}

bool Assignments::Held::has_lost_holder() const {
  if (holders) return tensor.use_count() < *holders;
  // A mere alias of a tensor that lives on, as `data()` gives, was never assigned to.
  return tensor.use_count() == 1 && tensor.storage().unique();
}

void Assignments::note_outside(const at::Tensor& tensor) {
  const c10::TensorImpl* key = tensor.unsafeGetTensorImpl();
  if (!tensor.storage().resizable() || key->is_wrapped_number()) return;
  descendants_.emplace(key, Descendant{WeakTensor(tensor.getIntrusivePtr()), {key}});
  held_.try_emplace(key, Held{tensor, std::nullopt});
}

void Assignments::note_result(const OperatorCall& call, const at::Tensor& result) {
  std::vector<const c10::TensorImpl*> sources;
  call.for_each_tensor([&](const at::Tensor& argument, bool /*is_written*/) {
    const auto known = descendants_.find(argument.unsafeGetTensorImpl());
    if (known == descendants_.end() || layout_hash(argument) != layout_hash(result)) return;
    for (const c10::TensorImpl* source : known->second.sources) {
      if (std::ranges::find(sources, source) == sources.end()) sources.push_back(source);
    }
  });
  if (sources.empty()) return;
  descendants_.emplace(result.unsafeGetTensorImpl(),
                       Descendant{WeakTensor(result.getIntrusivePtr()), std::move(sources)});
}

const c10::TensorImpl* Assignments::find_displaced(const MadeTensor& made) const {
  const auto is_dropped = [&](const c10::TensorImpl* key) {
    const auto held = held_.find(key);
    return held != held_.end() && held->second.has_lost_holder();
  };
  if (const auto known = descendants_.find(made.tensor._unsafe_get_target());
      known != descendants_.end()) {
    for (const c10::TensorImpl* source : known->second.sources) {
      if (is_dropped(source)) return source;
    }
  }
  for (const StoredTensors::Entry& other : of_others_) {
    const c10::TensorImpl* key = other.made.tensor._unsafe_get_target();
    if (other.made.op == made.op && is_dropped(key)) return key;
  }
  return nullptr;
}

void Assignments::undo(const std::vector<MadeTensor>& made) {
  std::vector<MadeTensor> own;
  for (const MadeTensor& each : made) {
    const at::Tensor tensor = locked(each.tensor);
    if (!tensor.defined()) continue;
    const c10::TensorImpl* displaced = tensor.is_view() ? nullptr : find_displaced(each);
    if (displaced != nullptr) {
      const at::Tensor old = held_.extract(displaced).mapped().tensor;
      tensor.unsafeGetTensorImpl()->shallow_copy_from(old.getIntrusivePtr());
      torch::autograd::impl::set_gradient_edge(
          tensor, {old.grad_fn(), static_cast<std::uint32_t>(old.output_nr())});
    }
    bool is_own = true;
    for (const StoredTensors::Entry& other : of_others_) {
      if (other.made.tensor._unsafe_get_target() != displaced) continue;
      stored_.add({each}, other.call);
      is_own = false;
    }
    if (is_own) own.push_back(each);
  }
  stored_.add(own, call_);
}

}  // namespace muster::core

#include "core/torch/recompute/replaced_state.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "core/torch/recompute/undo_log.h"

namespace muster::core {

void ReplacedState::note_outside(const at::Tensor& tensor) {
  if (!tensor.storage().resizable() || tensor.is_view() || tensor.is_nested() ||
      tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    return;
  }
  descendants_.emplace(tensor.unsafeGetTensorImpl(),
                       Descendant{WeakTensor(tensor.getIntrusivePtr()), {outside_.size()}});
  outside_.push_back(tensor);
}

void ReplacedState::note_result(const OperatorCall& call, const at::Tensor& result) {
  std::vector<std::size_t> sources;
  call.for_each_tensor([&](const at::Tensor& argument, bool /*is_written*/) {
    const auto known = descendants_.find(argument.unsafeGetTensorImpl());
    if (known == descendants_.end() || layout_hash(argument) != layout_hash(result)) return;
    for (const std::size_t source : known->second.sources) {
      if (std::ranges::find(sources, source) == sources.end()) sources.push_back(source);
    }
  });
  if (sources.empty()) return;
  descendants_.emplace(result.unsafeGetTensorImpl(),
                       Descendant{WeakTensor(result.getIntrusivePtr()), std::move(sources)});
}

void ReplacedState::restore() {
  const auto is_dropped = [&](std::size_t source) {
    return outside_[source].use_count() == 1 && outside_[source].storage().unique();
  };
  std::vector<std::pair<WeakTensor, std::size_t>> replacements;
  for (const auto& [key, descendant] : descendants_) {
    const auto source = std::ranges::find_if(descendant.sources, is_dropped);
    if (source != descendant.sources.end()) replacements.emplace_back(descendant.tensor, *source);
  }
  for (const auto& [successor, source] : replacements) {
    const at::Tensor tensor = locked(successor);
    const at::Tensor& old = outside_[source];
    if (!tensor.defined() || tensor.is_same(old) || tensor.is_view()) continue;
    tensor.unsafeGetTensorImpl()->shallow_copy_from(old.getIntrusivePtr());
    torch::autograd::impl::set_gradient_edge(
        tensor, {old.grad_fn(), static_cast<std::uint32_t>(old.output_nr())});
  }
  descendants_.clear();
  outside_.clear();
}

}  // namespace muster::core

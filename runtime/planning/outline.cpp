#include "runtime/planning/outline.h"

#include <unordered_map>

#include "base/fail.h"
#include "core/tensor/adapter.h"
#include "fsdp/unit_plan.h"
#include "parallel/pipeline/balance.h"
#include "runtime/models/quantize.h"
#include "runtime/models/torchscript.h"
#include "runtime/optim/owners.h"
#include "runtime/pipeline/placement.h"

namespace muster::planning {

Outline::Outline(ModuleRef model, const TrainingStep& step, const Settings& settings)
    : mirror_(model.script() != nullptr ? detail::mirror_of(*model.script()) : nullptr),
      module_(mirror_ ? *mirror_ : model.get()),
      named_tensors_(ModuleRef(module_)) {
  if (mirror_) detail::keep_kernels_unfused(*model.script());
  std::unordered_map<const void*, std::size_t> places;
  for (const core::ModelTensor& entry : named_tensors_.tensors) {
    if (!entry.shown().is_cpu() || detail::is_placed(entry.shown())) {
      fail("'{}' is prepared, dispatched or on a device already; plan before that", entry.name());
    }
    Weight& weight = weights_.emplace_back(Weight{entry.shown(), entry.is_parameter});
    if (entry.quantized.defined()) weight.packed_bytes = entry.tensor.numel();
    places[entry.tensor.unsafeGetTensorImpl()] = entry.index;
    places[entry.shown().unsafeGetTensorImpl()] = entry.index;
  }
  const auto visit = [&](const at::Tensor& tensor, const auto& note) {
    const auto found = places.find(tensor.unsafeGetTensorImpl());
    if (found != places.end()) note(weights_[found->second]);
  };

  for (const detail::QuantizableWeight& one : detail::quantizable_weights(module_, {})) {
    core::Packing smaller = one.packing;
    smaller.type = Quantization::kInt4;
    visit(one.weight, [&](Weight& weight) {
      if (!weight.is_trained()) weight.packable_bytes = {{one.packing.bytes(), smaller.bytes()}};
    });
  }
  const std::vector<FsdpUnit> units = fsdp::plan_units(module_, settings);
  has_experts_ = fsdp::has_experts(units, named_tensors_);
  for (const FsdpUnit& unit : units) {
    for (const at::Tensor& parameter : unit.parameters) {
      visit(parameter, [&](Weight& weight) { weight.unit = units_; });
    }
    ++units_;
  }
  if (!step.layers) return;
  max_stages_ = pp::max_stages(step.layers->list);
  is_divisible_ = detail::why_indivisible(model, *step.layers).empty();
  for (std::size_t layer = 0; layer < step.layers->list.size(); ++layer) {
    const auto note_use = [&](Weight& weight) { weight.layers.push_back(layer); };
    for (const at::Tensor& tensor : step.layers->list[layer].tensors) {
      visit(tensor, note_use);
      if (const auto adapter = core::adapter_of(tensor)) {
        visit(adapter->down, note_use);
        visit(adapter->up, note_use);
      }
    }
  }
}

}  // namespace muster::planning

// A Program as the layers of a pipeline.

#include <ATen/ops/scalar_tensor.h>
#include <fmt/format.h>

#include "base/fail.h"
#include "core/graph/program.h"

namespace muster::core::graph {
namespace {

// Among a micro-batch's values, the graph's own start with a sign that no argument's name has.
std::string tensor_key(Slot slot) { return fmt::format("%{}", slot); }
std::string number_key(Slot slot) { return fmt::format("%#{}", slot); }

void put_value(TensorMap& values, Slot slot, const c10::IValue& value) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) values[tensor_key(slot)] = value.toTensor();
  } else if (value.isScalar()) {
    values[number_key(slot)] = at::scalar_tensor(value.toScalar(), value.toScalar().type());
  }
}

c10::IValue find_value(const TensorMap& values, Slot slot) {
  if (const auto found = values.find(tensor_key(slot)); found != values.end()) return found->second;
  const auto found = values.find(number_key(slot));
  return found != values.end() ? c10::IValue(found->second.item()) : c10::IValue();
}

}  // namespace

Values Program::run_section(const Section& section, TensorMap& values,
                            Context::Checkpoint checkpoint) const {
  TensorMap batch = values;
  std::erase_if(batch, [](const auto& entry) { return entry.first.starts_with('%'); });
  Values frame(state_->size());
  std::ranges::move(signature().flatten(batch), std::back_inserter(frame));
  frame.resize(first_->values.size());
  c10::Device device = batch.empty() ? c10::Device(c10::kCPU) : batch.begin()->second.device();
  for (const Slot slot : section.inputs) {
    if (std::cmp_greater_equal(slot, state_->size())) continue;
    if (const at::Tensor own = state_->registered(slot); own.defined()) {
      frame[slot] = own;
      device = own.device();
      if (own.requires_grad() && c10::GradMode::is_enabled()) require_right_gradients();
    }
  }
  for (const Slot slot : section.inputs) {
    if (std::cmp_less(slot, state_->size()) && frame[slot].isNone()) {
      frame[slot] = state_->value(slot, device);
    }
  }
  for (const Slot slot : section.takes) frame[slot] = find_value(values, slot);
  for (const Slot slot : section.finishes) {
    values.erase(tensor_key(slot));
    values.erase(number_key(slot));
  }
  run_nodes(*first_, section.nodes, frame, context_on(device, std::move(checkpoint)));
  return frame;
}

Layers Program::layers(const std::function<Context::Checkpoint()>& checkpointing) const {
  if (!first_) fail("the exported model returns no tensor");
  const std::shared_ptr<const Program> self = shared_from_this();
  Layers layers{.loss_is_sum = first_is_sum_.value_or(false)};
  for (const Section& section : cut_at_modules(*first_, calls_)) {
    Layer& layer = layers.list.emplace_back(Layer{.name = section.name, .cost = section.cost});
    layer.run = [self, section, checkpointing](TensorMap& values) {
      const Values frame = self->run_section(section, values, checkpointing());
      for (const Slot slot : section.gives) put_value(values, slot, frame[slot]);
    };
    for (const Slot slot : section.inputs) {
      const at::Tensor own =
          std::cmp_less(slot, state_->size()) ? state_->registered(slot) : at::Tensor();
      if (own.defined()) layer.tensors.push_back(own);
    }
  }
  layers.list.back().run = [run = layers.list.back().run,
                            result = tensor_key(first_->outputs.front().slot)](TensorMap& values) {
    run(values);
    values["loss"] = values.at(result);
    std::erase_if(values, [](const auto& entry) { return entry.first.starts_with('%'); });
  };
  for (const ExportedInput& input : signature().tensor_inputs()) {
    if (!input.shape.empty() && input.shape.front() > 0) layers.fixed_rows = input.shape.front();
  }
  if (!layers.fixed_rows) layers.indivisible = indivisible_;
  if (first_->outputs.size() == 1) return layers;

  const Slot count = first_->outputs[1].slot;
  layers.weigh = [self, count, section = section_for(*first_, count)](TensorMap inputs) {
    if (!section) {
      fail(
          "the exported model's labels depend on its weights or on a random draw, so a pipeline "
          "cannot weigh its micro-batches; make the labels an input, or leave out --pp-size");
    }
    const c10::NoGradGuard no_grad;
    for (auto& [name, tensor] : inputs) tensor = tensor.clone();
    return self->run_section(*section, inputs, {})[count].toTensor().item<double>();
  };
  return layers;
}

}  // namespace muster::core::graph

#include "runtime/planning/step_trace.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <set>
#include <unordered_map>

#include "base/fail.h"
#include "core/autograd/backward_hooks.h"
#include "core/autograd/engine.h"
#include "core/tensor/dataless/dataless.h"
#include "core/tensor/operator_call.h"
#include "core/tensor/storage.h"
#include "core/torch/autocast.h"
#include "core/torch/default_generators.h"
#include "runtime/step/checkpointing_switch.h"

namespace muster::planning {
namespace {

using core::DatalessRun;
using BufferKind = TracedBuffer::Kind;
using OperatorKind = TracedOperator::Kind;
using Values = std::span<const c10::IValue>;

OperatorKind kind_of(const c10::OperatorHandle& op) {
  static const std::set<std::string_view> products = {"mm", "addmm", "addmm_", "bmm", "baddbmm"};
  static const std::set<std::string_view> sliceable = {
      "_to_copy",       "copy_",       "cat",          "stack",          "sum",
      "mean",           "masked_fill", "masked_fill_", "slice_backward", "select_backward",
      "native_dropout", "gather",      "scatter_"};
  const std::string_view whole = op.operator_name().name;
  const std::string_view name = whole.substr(whole.rfind(':') + 1);
  if (products.contains(name)) return OperatorKind::kProduct;
  if (name.starts_with("_scaled_dot_product_")) return OperatorKind::kAttention;
  if (name == "embedding") return OperatorKind::kLookup;
  if (name == "embedding_dense_backward") return OperatorKind::kTable;
  return op.hasTag(at::Tag::pointwise) || sliceable.contains(name) ||
                 name.find("softmax") != std::string_view::npos
             ? OperatorKind::kSliceable
             : OperatorKind::kOther;
}

std::vector<at::Tensor> tensors_in(Values values) {
  std::vector<at::Tensor> tensors;
  const auto add = [&](const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  };
  for (const c10::IValue& value : values) {
    add(value);
    if (value.isList()) std::ranges::for_each(value.toListRef(), add);
  }
  return tensors;
}

double flop_of(const c10::OperatorHandle& op, OperatorKind kind, const std::vector<at::Tensor>& in,
               const std::vector<at::Tensor>& out) {
  const std::string_view name = op.operator_name().name;
  const bool is_backward = name.ends_with("_backward");
  const auto count = [](const at::Tensor& tensor) { return static_cast<double>(tensor.numel()); };
  if (kind == OperatorKind::kProduct) {
    return 2 * count(out.front()) * static_cast<double>(in.back().size(-2));
  }
  if (kind == OperatorKind::kAttention) {
    return (is_backward ? 10 : 4) * count(in.front()) * static_cast<double>(in[1].size(-2));
  }
  if (!name.starts_with("aten::convolution")) return 0;
  const at::Tensor& weight = in[is_backward ? 2 : 1];
  return (is_backward ? 4 * count(in.front()) : 2 * count(out.front())) * count(weight) /
         static_cast<double>(weight.size(0));
}

class Recorder final : public DatalessRun::Listener, public core::BackwardListener {
 public:
  explicit Recorder(const Outline& model) : model_(model) {}

  StepTrace& trace() { return trace_; }
  void note_weight(std::size_t buffer, std::size_t weight) {
    trace_.buffers[buffer].kind = BufferKind::kWeight;
    trace_.buffers[buffer].weight = weight;
  }
  /// Returns the parameters to listen to.
  std::vector<at::Tensor> trained() {
    std::vector<at::Tensor> tensors;
    for (std::size_t i = 0; i < model_.weights().size(); ++i) {
      if (!model_.weights()[i].is_trained()) continue;
      std::vector<at::Tensor> all = model_.named_tensors().tensors[i].twins;
      all.push_back(model_.weights()[i].tensor);
      tensors.insert(tensors.end(), all.begin(), all.end());
      trained_.resize(tensors.size(), i);
    }
    return tensors;
  }

  void allocated(std::size_t /*buffer*/, std::size_t bytes) override {
    trace_.buffers.push_back({.bytes = static_cast<std::int64_t>(bytes), .born = now()});
    sources_.emplace_back();
  }
  void freed(std::size_t buffer) override { trace_.buffers[buffer].freed = now(); }

  void ran(const c10::OperatorHandle& op, Values arguments, Values results) override {
    const std::vector<at::Tensor> inputs = tensors_in(arguments);
    const std::vector<at::Tensor> outputs = tensors_in(results);
    TracedOperator made{.kind = kind_of(op)};
    made.flop = flop_of(op, made.kind, inputs, outputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (const auto buffer = DatalessRun::buffer_of(inputs[i])) {
        made.inputs.push_back(
            {*buffer, made.kind == OperatorKind::kLookup ? 0 : bytes_in(inputs[i])});
        note_use(made, inputs[i], trace_.buffers[*buffer], /*is_right=*/i + 1 == inputs.size());
      }
    }
    for (const at::Tensor& input :
         op.hasTag(at::Tag::pointwise) ? inputs : std::vector<at::Tensor>()) {
      if (input.is_floating_point() && !outputs.empty() &&
          input.itemsize() < outputs.front().itemsize()) {
        made.promoted_bytes += input.numel() * outputs.front().element_size();
      }
    }
    for (const at::Tensor& output : outputs) {
      const auto buffer = DatalessRun::buffer_of(output);
      if (!buffer) continue;
      made.outputs.push_back({*buffer, bytes_in(output)});
      for (const at::Tensor& input : inputs) {
        const auto source = DatalessRun::buffer_of(input);
        if (source && made.kind == OperatorKind::kSliceable && input.numel() == output.numel()) {
          sources_[*buffer].push_back(*source);
        }
      }
    }
    if (op.operator_name().name == "aten::_to_copy" && made.weight != kNone) {
      TracedBuffer& cast = trace_.buffers[made.outputs.front().buffer];
      cast.kind = BufferKind::kCast;
      cast.weight = made.weight;
    }
    made.layer = layer_of(made);
    trace_.operators.push_back(std::move(made));
  }

  void backward_started() override {}
  void gradients_expected(const std::vector<std::size_t>& /*parameters*/) override {}
  void backward_finished() override {}
  void gradient_arrived(std::size_t parameter, const core::NewGradient& gradient) override {
    if (!gradient.values.defined() || trace_.operators.empty()) return;
    trace_.operators.back().arrivals.push_back(trained_[parameter]);
    if (const auto buffer = DatalessRun::buffer_of(gradient.values)) {
      mark_gradient(*buffer, trained_[parameter]);
    }
  }

 private:
  static std::int64_t bytes_in(const at::Tensor& tensor) {
    return static_cast<std::int64_t>(std::min(tensor.nbytes(), tensor.storage().nbytes()));
  }
  std::size_t now() const { return trace_.operators.size(); }

  void note_use(TracedOperator& made, const at::Tensor& view, const TracedBuffer& buffer,
                bool is_right) const {
    if (buffer.kind != BufferKind::kWeight && buffer.kind != BufferKind::kCast) return;
    const at::Tensor& weight = model_.weights()[buffer.weight].tensor;
    if (made.weight != kNone && model_.weights()[made.weight].tensor.numel() >= weight.numel()) {
      return;
    }
    made.weight = buffer.weight;
    if (made.kind != OperatorKind::kProduct || weight.dim() != 2 || view.dim() < 2) return;
    made.summed_dim = view.stride(is_right ? -2 : -1) == weight.stride(1) ? 1 : 0;
  }

  /// In the forward pass that of the last weight, and in the backward pass that of the node.
  std::size_t layer_of(const TracedOperator& made) {
    const auto node = torch::autograd::get_current_node();
    if (!node && made.weight != kNone) {
      const std::vector<std::size_t>& layers = model_.weights()[made.weight].layers;
      if (const auto next = std::ranges::lower_bound(layers, layer_); next != layers.end()) {
        layer_ = *next;
      }
    }
    if (!node) {
      layers_by_node_.try_emplace(at::sequence_number::peek(), layer_);
    } else if (const auto found = layers_by_node_.upper_bound(node->sequence_nr());
               found != layers_by_node_.end()) {
      layer_ = found->second;
    }
    return layer_;
  }

  /// With the terms and the casts that it was made of.
  void mark_gradient(std::size_t index, std::size_t weight) {
    TracedBuffer& buffer = trace_.buffers[index];
    if (buffer.kind != BufferKind::kActivation) return;
    buffer.kind = BufferKind::kGradient;
    buffer.weight = weight;
    for (const std::size_t source : sources_[index]) mark_gradient(source, weight);
  }

  const Outline& model_;
  StepTrace trace_;
  std::vector<std::size_t> trained_;
  /// By buffer: those of its size that it was computed from, element by element.
  std::vector<std::vector<std::size_t>> sources_;
  std::map<std::uint64_t, std::size_t> layers_by_node_;
  std::size_t layer_ = 0;
};

/// Small whole numbers, such as positions and masks, may steer the model, so they keep their
/// values.
std::shared_ptr<void> on_copies(const Outline& model, std::set<const void*>& seen) {
  constexpr std::size_t kSmallBytes = std::size_t{1} << 23;
  std::vector<std::pair<c10::Storage, c10::Storage>> swapped;
  for (const Weight& weight : model.weights()) {
    const at::Tensor& tensor = weight.tensor;
    if (tensor.is_floating_point() || tensor.storage().nbytes() > kSmallBytes ||
        core::provider_of(tensor) || !seen.insert(tensor.storage().unsafeGetStorageImpl()).second) {
      continue;
    }
    const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
    swapped.emplace_back(
        tensor.storage(),
        core::make_view(tensor.storage(), {bytes}, {1}, 0, at::kByte).clone().storage());
  }
  const auto swap_all = [swapped](void* /*unused*/) {
    for (const auto& [own, copy] : swapped) core::swap_memory(own, copy);
  };
  swap_all(nullptr);
  return {nullptr, swap_all};
}

}  // namespace

StepTrace trace_step(const Outline& model, const TrainingStep& step, const TraceKey& key,
                     bool on_gpus) {
  core::Generators generators(0);
  const core::GeneratorScope own_draws(generators);
  const c10::AutoGradMode with_gradients(true);
  const TensorMap batch = step.make_batch(key.rows, key.length);
  Recorder recorder(model);
  StepTrace& trace = recorder.trace();
  for (const auto& [name, tensor] : batch) {
    if (tensor.defined()) trace.batch_bytes += static_cast<std::int64_t>(tensor.nbytes());
  }
  detail::CheckpointingSwitch checkpointing(key.checkpoints);
  std::set<const void*> seen;
  const std::shared_ptr<void> copies = on_copies(model, seen);
  {
    DatalessRun run(recorder, on_gpus);
    for (std::size_t i = 0; i < model.weights().size(); ++i) {
      const at::Tensor& tensor = model.weights()[i].tensor;
      checkpointing.add({tensor});
      if (!seen.insert(tensor.storage().unsafeGetStorageImpl()).second) continue;
      recorder.note_weight(run.stand_in_for(tensor.storage()), i);
    }
    const core::BackwardHooks hooks(recorder.trained(), recorder);
    at::Tensor loss;
    {
      const core::AutocastScope precision(c10::kCPU, key.autocast);
      loss = step.loss(batch);
    }
    if (!loss.defined() || loss.numel() != 1) fail("the step's loss must be one number");
    trace.backward = trace.operators.size();
    // No accelerator of the program's is to take it for one of its own.
    if (loss.requires_grad()) {
      core::take_backward({loss}, {}, [](const core::BackwardCall& call) { call.run(1); });
    }
  }
  trace.is_checkpointed = key.checkpoints && !checkpointing.is_unused();
  return std::move(trace);
}

}  // namespace muster::planning

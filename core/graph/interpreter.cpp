#include "core/graph/interpreter.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <muster/loss.h>

#include "base/fail.h"
#include "core/graph/modes.h"
#include "core/graph/operators.h"
#include "core/half_types.h"
#include "core/torch/autocast.h"

namespace muster::core::graph {
namespace {

Tensors tensors_among(const Values& values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  }
  return tensors;
}

at::Tensor fused_loss(const Values& x) {
  const std::int64_t reduction = x[4].toInt();
  return linear_cross_entropy(
      x[0].toTensor(), x[1].toTensor(), x[3].toTensor(),
      {.bias = x[2].isNone() ? at::Tensor() : x[2].toTensor(),
       .ignore_index = x[5].toInt(),
       .label_smoothing = x[6].toDouble(),
       .reduction = reduction == at::Reduction::Mean  ? LossReduction::kMean
                    : reduction == at::Reduction::Sum ? LossReduction::kSum
                                                      : LossReduction::kNone});
}

/// All of Transformers' mixtures of experts call this operator, which is defined in Python.
at::Tensor grouped_product(const at::Tensor& rows, const at::Tensor& matrices,
                           const at::Tensor& ends) {
  const at::Tensor counts = ends.to(at::kCPU, at::kLong).diff(1, 0, at::zeros({1}, at::kLong));
  std::vector<std::int64_t> sizes(counts.const_data_ptr<std::int64_t>(),
                                  counts.const_data_ptr<std::int64_t>() + counts.numel());
  // Rows past the last group give zeros.
  sizes.push_back(rows.size(0) - counts.sum().item<std::int64_t>());
  const Tensors parts = rows.split_with_sizes(sizes);
  Tensors products;
  for (const at::Tensor& matrix : matrices.unbind()) {
    products.push_back(parts.at(products.size()).mm(matrix).to(rows.scalar_type()));
  }
  products.push_back(rows.new_zeros({sizes.back(), matrices.size(-1)}));
  return at::cat(products);
}

/// Transformers always builds a mask while it is exported, and attention is faster with none. A
/// GPU's host would have to wait to look at it.
void drop_plain_mask(Values& attention) {
  c10::IValue& given = attention[3];
  c10::IValue& is_causal = attention[5];
  if (!given.isTensor() || is_true(is_causal)) return;
  const at::Tensor mask = given.toTensor();
  if (!mask.is_cpu() || mask.scalar_type() != at::kBool || mask.dim() != 4 ||
      mask.size(2) != attention[0].toTensor().size(-2) ||
      mask.size(3) != attention[1].toTensor().size(-2)) {
    return;
  }
  const bool hides_nothing = is_true(mask.all());
  if (!hides_nothing && !is_true(mask.eq(mask.new_ones(mask.sizes().slice(2)).tril()).all())) {
    return;
  }
  given = {};
  is_causal = !hides_nothing;
}

class Frame {
 public:
  Frame(const Graph& graph, Values inputs, const std::shared_ptr<const Context>& context)
      : graph_(graph), values_(std::move(inputs)), context_(context) {
    values_.resize(graph.values.size());
  }

  Values run() && {
    for (const Node& node : graph_.nodes) step(node);
    Values results;
    for (const Operand& output : graph_.outputs) results.push_back(value_of(output, true));
    return results;
  }

  /// Returns the frame's values.
  Values run(const std::vector<std::size_t>& nodes) && {
    for (const std::size_t place : nodes) step(graph_.nodes[place]);
    return std::move(values_);
  }

 private:
  void step(const Node& node) {
    const bool is_training = context_->is_training[node.calls.empty() ? 0 : call_of(node).module];
    for (const Operand& operand : node.operands) stack_.push_back(value_of(operand, is_training));
    for (const Slot slot : node.last_uses) values_[slot] = {};
    if (is_training || node.in_eval == Node::InEval::kRuns) {
      execute_and_explain(node, stack_);
    } else if (node.in_eval == Node::InEval::kGivesFirstOperand) {
      stack_.resize(1);
    } else {
      refuse_evaluation(node, *context_->calls);
    }
    store(node, stack_);
    stack_.clear();
  }

  const ModuleCall& call_of(const Node& node) const {
    return (*context_->calls)[node.calls.back()];
  }

  std::string place_of(const Node& node) const { return node.place(*context_->calls); }

  c10::IValue value_of(const Operand& operand, bool is_training) const {
    switch (operand.kind) {
      case Operand::Kind::kConstant:
        return operand.constant;
      case Operand::Kind::kValue:
        return converted(values_[operand.slot], operand.type);
      case Operand::Kind::kDevice:
        return context_->device;
      case Operand::Kind::kByMode:
        return operand.elements[is_training ? 0 : 1].constant;
      case Operand::Kind::kList:
        break;
    }
    c10::impl::GenericList list(operand.type ? operand.type : c10::AnyType::get());
    list.reserve(operand.elements.size());
    for (const Operand& element : operand.elements) list.push_back(value_of(element, is_training));
    return list;
  }

  void store(const Node& node, Values& stack) {
    if (node.results.empty()) return;
    std::size_t count = 0;
    const auto put = [&](c10::IValue value) {
      if (count < node.results.size() && node.results[count] != kNoSlot) {
        values_[node.results[count]] = std::move(value);
      }
      ++count;
    };
    for (c10::IValue& result : stack) {
      if (result.isList()) {
        std::ranges::for_each(result.toListRef(), put);
      } else {
        put(std::move(result));
      }
    }
    if (count == node.results.size()) return;
    fail("{} in {} gives {} results for these inputs, but gave {} when the model was exported",
         node.name, place_of(node), count, node.results.size());
  }

  /// The error keeps its type, by which a program knows that memory has run out.
  void execute_and_explain(const Node& node, Values& stack) const {
    try {
      execute(node, stack);
    } catch (c10::Error& error) {
      if (node.graphs.empty()) {
        error.add_context(
            fmt::format("at {} in {} of the exported model", node.name, place_of(node)));
      }
      throw;
    }
  }

  /// On the stack, after the first few of its values.
  Values run_inner(const Graph& graph, Values& stack, std::ptrdiff_t settings) const {
    stack.erase(stack.begin(), stack.begin() + settings);
    return run_graph(graph, std::move(stack), context_);
  }

  /// Python refuses one value for each channel before it calls the operator. Here the other ranks
  /// may have more, which only the result tells.
  void batch_norm(const Node& node, Values& stack) const {
    const at::Tensor& input = stack[0].toTensor();
    const bool has_one_value =
        input.dim() > 1 && input.numel() == input.size(1) && is_true(stack[5]);
    const c10::IValue variance = stack[4];
    node.op->callBoxed(stack);
    if (!has_one_value || !variance.isTensor() || !is_true(variance.toTensor().isnan().any())) {
      return;
    }
    fail(
        "the batch norm in {} trains on one value for each channel, which has no variance; leave "
        "no batch with a single row",
        place_of(node));
  }

  /// Replaces the operands on the stack with the results.
  void execute(const Node& node, Values& stack) const {
    switch (node.kind) {
      case Node::Kind::kOperator:
        if (node.name == "aten::scaled_dot_product_attention") drop_plain_mask(stack);
        node.name == "aten::batch_norm" ? batch_norm(node, stack) : node.op->callBoxed(stack);
        break;
      case Node::Kind::kArithmetic:
        stack = {node.arithmetic(stack)};
        break;
      case Node::Kind::kIdentity:
        break;
      case Node::Kind::kAssign: {
        const c10::NoGradGuard no_grad;
        stack[0].toTensor().copy_(stack[1].toTensor());
        break;
      }
      case Node::Kind::kFusedLoss:
        stack = {fused_loss(stack)};
        break;
      case Node::Kind::kGroupedProduct:
        stack = {grouped_product(stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor())};
        break;
      case Node::Kind::kCall:
        stack = run_inner(node.graphs[0], stack, 0);
        break;
      case Node::Kind::kBlock:
        stack = context_->checkpoint ? run_checkpointed(node.graphs[0], stack)
                                     : run_inner(node.graphs[0], stack, 0);
        break;
      case Node::Kind::kGradMode: {
        const c10::AutoGradMode mode(is_true(stack[0]));
        stack = run_inner(node.graphs[0], stack, 1);
        break;
      }
      case Node::Kind::kAutocast: {
        const c10::DeviceType device = context_->device.type();
        const at::ScalarType dtype =
            stack[0].isNone() ? at::autocast::get_autocast_dtype(device) : stack[0].toScalarType();
        // Python switches it off for a type that it cannot cast to.
        const bool is_on = is_true(stack[1]) && is_half_type(dtype);
        const AutocastScope autocast(device, is_on ? std::optional(dtype) : std::nullopt);
        stack = run_inner(node.graphs[0], stack, 2);
        break;
      }
      case Node::Kind::kCond:
        stack = run_inner(node.graphs[is_true(stack[0]) ? 0 : 1], stack, 1);
        break;
    }
  }

  Values run_checkpointed(const Graph& graph, Values& inputs) const {
    // The second call is given stand-ins for the activations, and finds the rest as it was.
    Values others = inputs;
    std::vector<std::size_t> places;
    Tensors activations;
    Tensors buffers;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].isTensor() || !inputs[i].toTensor().defined()) continue;
      if (!graph.values[i].is_state) {
        places.push_back(i);
        activations.push_back(std::exchange(others[i], {}).toTensor());
      } else if (graph.values[i].is_buffer) {
        buffers.push_back(inputs[i].toTensor());
      }
    }
    Values results;
    context_->checkpoint(
        [&] { return tensors_among(results = run_graph(graph, std::move(inputs), context_)); },
        [&graph, others, places, context = context_](const Tensors& stand_ins) {
          Values again = others;
          for (std::size_t i = 0; i < places.size(); ++i) again[places[i]] = stand_ins[i];
          return tensors_among(run_graph(graph, std::move(again), context));
        },
        std::move(activations), std::move(buffers));
    return results;
  }

  const Graph& graph_;
  Values values_;
  Values stack_;
  const std::shared_ptr<const Context>& context_;
};

}  // namespace

Values run_graph(const Graph& graph, Values inputs, const std::shared_ptr<const Context>& context) {
  return Frame(graph, std::move(inputs), context).run();
}

void run_nodes(const Graph& graph, const std::vector<std::size_t>& nodes, Values& frame,
               const std::shared_ptr<const Context>& context) {
  frame = Frame(graph, std::move(frame), context).run(nodes);
}

}  // namespace muster::core::graph

#include <muster/loss.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

#include "base/fail.h"
#include "core/autograd/tied_embeddings.h"
#include "core/kernels/chunked_loss.h"
#include "core/layout/sliced_tensor.h"
#include "core/tensor/adapter.h"
#include "core/text.h"
#include "core/torch/autocast.h"
#include "core/torch/model_autocast.h"

// Note [Gradients ahead of the backward pass]
// The gradients of a mean or a sum are known, but for one factor, as soon as a chunk's logits are.
// So the forward pass computes them, and nothing is computed twice. The backward pass computes the
// logits again only where that does not serve: for a loss for each label, for a second pass over a
// retained graph, and in fp16, where small gradients would vanish without the loss scale.
namespace muster {
namespace {

using core::ChunkedLoss;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What a call keeps for its backward pass, beside its tensors.
struct LossCall : torch::CustomClassHolder {
  /// Without its tensors, which autograd holds and checks for changes.
  ChunkedLoss loss;
  LossReduction reduction;
  ChunkedLoss::Wanted wanted;
  std::optional<std::array<at::Tensor, 3>> gradients;
  std::array<at::Tensor, 2> factors_of_weight;
  /// Null unless the weight is tied.
  core::LateGradient::NodePointer late;

  void leave_product_to_late(double factor) {
    static_cast<core::LateGradient&>(*late).make_with(
        [both = std::exchange(factors_of_weight, {}), factor, dtype = loss.sum_type()] {
          const core::AutocastScope own_casts(c10::kCPU, std::nullopt);
          const at::Tensor product = at::mm(both[0], both[1]).to(dtype);
          return factor == 1 ? product : product.mul_(factor);
        });
  }

  ChunkedLoss with(const variable_list& tensors) const {
    ChunkedLoss full = loss;
    full.input = tensors[0];
    full.weight = tensors[1];
    full.bias = tensors[2];
    full.labels = tensors[3];
    return full;
  }

  at::Tensor count(const at::Tensor& labels) const {
    return labels.ne(loss.ignore_index).sum().to(loss.sum_type());
  }

  /// The result's derivative by the loss of a label that counts.
  at::Tensor share_of_each(const at::Tensor& labels) const {
    return reduction == LossReduction::kMean
               ? count(labels).clamp_min(1).reciprocal()
               : at::ones({}, labels.options().dtype(loss.sum_type()));
  }
};

struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const at::Tensor& labels, const c10::intrusive_ptr<LossCall>& call) {
    const variable_list tensors = {input, weight, bias.value_or(at::Tensor()), labels};
    context->save_for_backward(tensors);
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    // See Note [Gradients ahead of the backward pass].
    const bool is_ahead = call->reduction != LossReduction::kNone &&
                          call->loss.dtype != at::kHalf && call->wanted != ChunkedLoss::Wanted{};
    auto [losses, gradients, factors_of_weight] =
        is_ahead ? call->with(tensors).run(call->share_of_each(labels), call->wanted)
                 : call->with(tensors).run({}, {});
    if (is_ahead) call->gradients = std::move(gradients);
    call->factors_of_weight = std::move(factors_of_weight);
    call->loss.may_leave_product = false;
    if (call->reduction == LossReduction::kNone) return losses;
    return call->reduction == LossReduction::kSum ? losses.sum()
                                                  : losses.sum().div_(call->count(labels));
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    if (c10::GradMode::is_enabled()) {
      fail(
          "linear_cross_entropy() keeps no logits, so it has no second derivative; with "
          "create_graph, call linear and cross_entropy");
    }
    auto& call = static_cast<LossCall&>(*context->saved_data["call"].toCapsule());
    const ChunkedLoss loss = call.with(context->get_saved_variables());
    const core::AutocastScope own_casts(loss.input.device().type(), std::nullopt);
    const at::Tensor& factor = incoming.front();
    auto gradients = std::exchange(call.gradients, std::nullopt);
    if (call.factors_of_weight[0].defined()) call.leave_product_to_late(factor.item<double>());
    if (!gradients) {
      gradients = loss.run(factor * call.share_of_each(loss.labels), call.wanted).gradients;
    } else if (!factor.is_cpu() || factor.item<double>() != 1) {
      for (const at::Tensor& gradient : *gradients) {
        // With no dimension, a GPU would round the factor to a half gradient's type.
        if (gradient.defined()) gradient.mul_(factor.to(gradient.device()).view({1}));
      }
    }
    for (const at::Tensor& gradient : *gradients) {
      if (gradient.defined() && core::term_of(gradient).defined()) {
        core::complete_with_pass(gradient);
      }
    }
    return {(*gradients)[0], (*gradients)[1], (*gradients)[2], {}, {}};
  }
};

std::string tensor_text(const at::Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  return fmt::format("{} {}", core::dtype_text(tensor.scalar_type()),
                     core::shape_text(tensor.sizes()));
}

/// Returns the type of the products.
at::ScalarType check_loss_arguments(const at::Tensor& input, const at::Tensor& weight,
                                    const at::Tensor& labels,
                                    const LinearCrossEntropyOptions& options) {
  const at::Tensor& bias = options.bias;
  const auto refuse = [&](const char* rule) {
    fail("linear_cross_entropy() was given the input {}, the weight {}, {}and the labels {}; {}",
         tensor_text(input), tensor_text(weight),
         bias.defined() ? fmt::format("the bias {}, ", tensor_text(bias)) : "", tensor_text(labels),
         rule);
  };
  if (!input.defined() || !weight.defined() || input.dim() < 1 || weight.dim() != 2 ||
      weight.size(0) < 1 || input.size(-1) != weight.size(1) ||
      (bias.defined() && bias.sizes() != weight.sizes().slice(0, 1))) {
    refuse("the input must be [..., width], the weight [classes, width], and a bias [classes]");
  }
  if (!labels.defined() || labels.scalar_type() != at::kLong ||
      labels.sizes() != input.sizes().slice(0, input.sizes().size() - 1)) {
    refuse("the labels must be int64, in the input's shape without its last dimension");
  }
  const std::optional<at::ScalarType> autocast = core::autocast_type_for(input, weight);
  const auto type_of = [&](const at::Tensor& tensor) {
    if (!tensor.is_floating_point()) refuse("all but the labels must be floating-point");
    return tensor.scalar_type() == at::kDouble ? at::kDouble
                                               : autocast.value_or(tensor.scalar_type());
  };
  const at::ScalarType dtype = type_of(input);
  if (type_of(weight) != dtype || (bias.defined() && type_of(bias) != dtype)) {
    refuse("convert the input to the layer's type");
  }
  if (std::isnan(options.label_smoothing) || options.label_smoothing < 0 ||
      options.label_smoothing > 1) {
    fail("linear_cross_entropy() was given the label_smoothing {}; it must be from 0 to 1",
         options.label_smoothing);
  }
  return dtype;
}

}  // namespace

at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& labels,
                                const LinearCrossEntropyOptions& options) {
  if (weight.defined() && core::adapter_of(weight)) {
    return linear_cross_entropy(input, core::with_adapter(weight), labels, options);
  }
  const at::Tensor& bias = options.bias;
  const auto call = c10::make_intrusive<LossCall>();
  call->loss = {.ignore_index = options.ignore_index,
                .label_smoothing = options.label_smoothing,
                .dtype = check_loss_arguments(input, weight, labels, options)};
  call->reduction = options.reduction;
  const auto is_wanted = [](const at::Tensor& tensor) {
    return c10::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad();
  };
  call->wanted = {is_wanted(input), is_wanted(weight), is_wanted(bias)};

  if (call->wanted[1] && input.is_cpu() && labels.numel() < input.size(-1)) {
    call->late = core::LateGradient::for_head(input, weight);
    call->loss.may_leave_product = static_cast<bool>(call->late);
  }

  const core::AutocastScope own_casts(input.device().type(), std::nullopt);
  const at::Tensor result =
      LinearCrossEntropy::apply(input.reshape({labels.numel(), input.size(-1)}), weight,
                                bias.defined() ? std::optional(bias) : std::nullopt,
                                labels.reshape(-1).to(input.device()), call);
  if (call->factors_of_weight[0].defined()) {
    core::LateGradient::insert(call->late, result, 1, weight);
  }
  return options.reduction == LossReduction::kNone ? result.view(labels.sizes()) : result;
}

}  // namespace muster

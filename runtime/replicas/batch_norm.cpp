#include "runtime/replicas/batch_norm.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/autograd/engine.h"
#include "core/torch/autocast.h"

namespace muster::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct HeldPeers : torch::CustomClassHolder {
  explicit HeldPeers(BatchNormPeers given) : peers(std::move(given)) {}

  static void save(AutogradContext* context, const BatchNormPeers& peers) {
    context->saved_data["peers"] = c10::IValue::make_capsule(c10::make_intrusive<HeldPeers>(peers));
  }
  static const BatchNormPeers& in(AutogradContext* context) {
    return static_cast<HeldPeers&>(*context->saved_data["peers"].toCapsule()).peers;
  }

  BatchNormPeers peers;
};

/// Other ranks' losses depend on the rows that count.
at::Tensor marked(at::Tensor result, const BatchNormPeers& peers) {
  if (peers.rows_count) core::mark_as_collective(result);
  return result;
}

/// Collective. In place.
at::Tensor sum_over_ranks(const BatchNormPeers& peers, const char* what, at::Tensor own) {
  if (!peers.rows_count) own.zero_();
  peers.process_group->run_in_stream(core::all_reduce(
      fmt::format("sharing the {} of the batch norm with '{}' (all ranks must run it, unless "
                  "sync_batch_norm is off)",
                  what, peers.name),
      own, Reduction::kSum));
  return own;
}

/// The same, for a graph.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& own,
                            const BatchNormPeers& peers) {
    HeldPeers::save(context, peers);
    return sum_over_ranks(peers, "second derivatives", own.clone(at::MemoryFormat::Contiguous));
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {apply(gradients.front(), HeldPeers::in(context)), {}};
  }
};

at::ScalarType wide_type(const at::Tensor& input) {
  return at::promote_types(input.scalar_type(), at::kFloat);
}

/// A value for each channel, in the shape that fits `input`.
at::Tensor by_channel(const at::Tensor& values, const at::Tensor& input) {
  std::vector<std::int64_t> shape(input.sizes().size(), 1);
  shape[1] = input.size(1);
  return values.view(shape);
}

/// Of all ranks' rows, in float64.
struct BatchStatistics {
  /// Of the elements in each channel.
  at::Tensor count;
  at::Tensor mean;
  at::Tensor variance;
};

BatchStatistics statistics_of(const at::Tensor& input, const BatchNormPeers& peers) {
  // The count, the sum and the sum of squares. Float64 has the digits that their difference needs.
  at::Tensor sums;
  if (input.numel() > 0) {
    const auto [mean, variance] =
        at::batch_norm_update_stats(input.to(wide_type(input)), {}, {}, 0);
    const at::Tensor wide = mean.to(at::kDouble);
    sums = at::stack({at::ones_like(wide), wide, variance.to(at::kDouble).addcmul_(wide, wide)})
               .mul_(input.numel() / input.size(1));
  } else {
    sums = at::zeros({3, input.size(1)}, input.options().dtype(at::kDouble));
  }
  sum_over_ranks(peers, "statistics", sums);
  const at::Tensor moments = sums / sums[0].clamp_min(1);
  return {sums[0], moments[1], at::addcmul(moments[2], moments[1], moments[1], -1).clamp_min_(0)};
}

/// As LibTorch's kernels do it, autograd does not notice.
void update_running(const BatchNormCall& call, const BatchStatistics& whole) {
  // Fewer than two values have no variance.
  const at::Tensor momentum = whole.count.sub(1).clamp_(0, 1).mul_(call.momentum);
  const auto update = [&](const at::Tensor& running, const at::Tensor& present) {
    running.variable_data().copy_(at::lerp(running.to(at::kDouble), present, momentum));
  };
  if (call.running_mean.defined()) update(call.running_mean, whole.mean);
  if (call.running_var.defined()) {
    update(call.running_var, whole.variance * whole.count / (whole.count - 1).clamp_min_(1));
  }
}

/// What the backward pass has of the forward one.
struct SavedBatch {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor count;
  at::Tensor mean;
  at::Tensor variance;
  double eps;
};

/// Those of the input, and this rank's part of those of the weight and the bias.
using BatchGradients = std::array<at::Tensor, 3>;

BatchGradients gradients_of(const at::Tensor& gradient, const SavedBatch& saved,
                            const BatchNormPeers& peers) {
  const at::Tensor& input = saved.input;
  const at::Tensor inverse = saved.variance.add(saved.eps).rsqrt_();
  // Before the collective, and with no rows too: under FSDP, using the weight is one itself.
  const at::Tensor slope = saved.weight.defined() ? inverse * saved.weight : inverse;
  at::Tensor of_weight = at::zeros_like(inverse);
  at::Tensor of_bias = at::zeros_like(inverse);
  if (input.numel() > 0) {
    std::tie(std::ignore, of_weight, of_bias) =
        at::native_batch_norm_backward(gradient, input, at::ones_like(inverse), {}, {}, saved.mean,
                                       inverse, /*train=*/true, saved.eps, {false, true, true});
  }
  // A filler's rows move no statistics, but other ranks' losses may depend on what those make of
  // them.
  BatchNormPeers senders = peers;
  senders.rows_count |= core::loss_is_muted();
  const at::Tensor shifts = sum_over_ranks(senders, "gradients", at::stack({of_weight, of_bias}))
                                .div_(saved.count)
                                .mul_(slope)
                                .neg_();
  if (!peers.rows_count) shifts.zero_();
  const at::Tensor of_input = (input - by_channel(saved.mean, input))
                                  .mul_(by_channel(shifts[0] * inverse, input))
                                  .add_(by_channel(shifts[1], input))
                                  .addcmul_(gradient, by_channel(slope, input));
  return {of_input, of_weight, of_bias};
}

/// The same by operators that have gradients themselves, for `create_graph`.
BatchGradients gradients_with_graph(const at::Tensor& gradient, const SavedBatch& saved,
                                    const BatchNormPeers& peers) {
  const at::Tensor input = saved.input.to(wide_type(saved.input));
  std::vector<std::int64_t> rows = {0};
  for (std::int64_t dim = 2; dim < input.dim(); ++dim) rows.push_back(dim);
  const auto mean_of = [&](const at::Tensor& own_sums) {
    return by_channel(marked(SumOverRanks::apply(own_sums, peers), peers) / saved.count, input);
  };
  const at::Tensor centred = input - mean_of(input.sum(rows));
  const at::Tensor inverse = (mean_of(centred.square().sum(rows)) + saved.eps).rsqrt();
  const at::Tensor normal = centred * inverse;
  const at::Tensor of_weight = (gradient * normal).sum(rows);
  const at::Tensor of_bias = gradient.to(input.scalar_type()).sum(rows);
  const at::Tensor shifted = gradient - mean_of(of_bias);
  const at::Tensor of_input = (shifted - (normal * mean_of(of_weight))) * inverse;
  return {saved.weight.defined() ? of_input * by_channel(saved.weight, input) : of_input, of_weight,
          of_bias};
}

struct SynchronisedBatchNorm : torch::autograd::Function<SynchronisedBatchNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias, const BatchNormCall& call,
                            const BatchNormPeers& peers) {
    const BatchStatistics whole = statistics_of(input, peers);
    update_running(call, whole);
    const at::ScalarType wide = wide_type(input);
    const at::Tensor mean = whole.mean.to(wide);
    const at::Tensor variance = whole.variance.to(wide);
    HeldPeers::save(context, peers);
    context->saved_data["eps"] = call.eps;
    context->saved_data["has_bias"] = bias.has_value();
    context->save_for_backward(
        {input, call.weight, whole.count.clamp_min(1).to(wide), mean, variance});
    if (input.numel() == 0) return at::empty_like(input);
    const auto widened = [&](const std::optional<at::Tensor>& tensor) {
      return tensor ? tensor->to(wide) : at::Tensor();
    };
    return std::get<0>(at::native_batch_norm(input, widened(weight), widened(bias), mean, variance,
                                             /*training=*/false, /*momentum=*/0, call.eps));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list tensors = context->get_saved_variables();
    const SavedBatch saved{tensors[0], tensors[1], tensors[2],
                           tensors[3], tensors[4], context->saved_data["eps"].toDouble()};
    const core::AutocastScope as_they_are(saved.input.device().type(), std::nullopt);
    const auto compute = c10::GradMode::is_enabled() ? &gradients_with_graph : &gradients_of;
    const BatchGradients found = compute(gradients.front(), saved, HeldPeers::in(context));
    // The engine casts each to the type of its tensor.
    return {found[0],
            saved.weight.defined() ? found[1] : at::Tensor(),
            context->saved_data["has_bias"].toBool() ? found[2] : at::Tensor(),
            {},
            {}};
  }
};

}  // namespace

at::Tensor synchronised_batch_norm(const BatchNormCall& call, const BatchNormPeers& peers) {
  for (const at::Tensor* tensor :
       {&call.weight, &call.bias, &call.running_mean, &call.running_var}) {
    TORCH_CHECK(!tensor->defined() || tensor->numel() == call.input.size(1),
                "the batch norm with '", peers.name, "' has ", tensor->numel(),
                " channels, but its input has ", call.input.size(1));
  }
  const auto if_any = [](const at::Tensor& tensor) {
    return tensor.defined() ? std::optional(tensor) : std::nullopt;
  };
  const core::AutocastScope as_they_are(call.input.device().type(), std::nullopt);
  return marked(
      SynchronisedBatchNorm::apply(call.input, if_any(call.weight), if_any(call.bias), call, peers),
      peers);
}

}  // namespace muster::detail

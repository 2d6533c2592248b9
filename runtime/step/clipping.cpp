#include "runtime/step/clipping.h"

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include <map>
#include "base/fail.h"
#include "core/layout/shard_gradients.h"
#include "runtime/step/gradient_kernels.h"

namespace muster::detail {
namespace {

/// The same as in LibTorch's own function.
constexpr double kNormMargin = 1e-6;

/// The trained tensors that have a gradient, each once.
std::vector<at::Tensor> with_gradients(Training& training,
                                       const std::vector<at::Tensor>& parameters) {
  training.complete_gradients();
  std::vector<at::Tensor> found;
  std::unordered_set<const void*> seen;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor trained = training.models().trained_tensor(parameter);
    if (const auto spent = core::SpentGradient::of(trained.grad())) spent->refuse_use();
    if (trained.grad().defined() && seen.insert(trained.unsafeGetTensorImpl()).second) {
      found.push_back(trained);
    }
  }
  return found;
}

at::Tensor total_norm(const PreparedModels& models, const std::vector<at::Tensor>& trained,
                      double norm_type) {
  const bool is_largest = std::isinf(norm_type);
  const c10::Device place = models.optimizer_device();
  std::map<core::ProcessGroup*, std::vector<at::Tensor>> by_holders;
  core::ProcessGroup& stages = models.job().along(core::kPipelineAxis);
  for (const at::Tensor& tensor : trained) {
    if (models.stage_of(tensor).value_or(0) != stages.rank()) continue;
    by_holders[models.holders_of(tensor)].push_back(tensor.grad());
  }
  at::Tensor total;
  const auto add = [&](const at::Tensor& part) {
    if (!total.defined()) {
      total = part;
    } else {
      total = is_largest ? total.maximum(part) : total.add(part);
    }
  };
  const auto reduced = [&](core::ProcessGroup& ranks, at::Tensor part) {
    core::Collective sum = core::all_reduce("clipping gradients", part,
                                            is_largest ? Reduction::kMax : Reduction::kSum);
    place.is_cpu() ? ranks.run(std::move(sum).between_hosts())
                   : ranks.run_in_stream(std::move(sum));
    return part;
  };
  // Each replica's shards count once, and so does a gradient that every rank has whole.
  for (core::ProcessGroup* holders : models.holder_groups()) {
    add(reduced(*holders, norm_power(by_holders[holders], norm_type, place)));
  }
  if (!total.defined() || by_holders.contains(nullptr)) {
    add(norm_power(by_holders[nullptr], norm_type, place));
  }
  if (stages.size() > 1) total = reduced(stages, total);
  return is_largest ? total : total.pow(1 / norm_type);
}

}  // namespace

NormClip::NormClip(const PreparedModels& models, const std::vector<at::Tensor>& trained,
                   double max_norm, double norm_type)
    : max_norm_(max_norm) {
  const core::Traced traced(core::Activity::kOptimizer, "clipping");
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& tensor : trained) gradients_.push_back(tensor.grad());
  norm_ = total_norm(models, trained, norm_type);
}

bool NormClip::is_known_to_fit() const {
  return norm_.is_cpu() && norm_.item<double>() + kNormMargin <= max_norm_;
}

void NormClip::apply() const {
  if (is_known_to_fit()) return;
  const core::Traced traced(core::Activity::kOptimizer, "clipping");
  const c10::NoGradGuard no_grad;
  if (norm_.is_cpu()) {
    multiply(gradients_, max_norm_ / (norm_.item<double>() + kNormMargin));
  } else {
    multiply(gradients_, norm_.add(kNormMargin).reciprocal_().mul_(max_norm_).clamp_max_(1));
  }
}

at::Tensor NormClip::as_grad_scale() const {
  // The kernels take it in float32, and on the device of the gradients.
  const auto fits_kernel = [&](const at::Tensor& gradient) {
    return gradient.scalar_type() == at::kFloat && gradient.device() == norm_.device();
  };
  if (is_known_to_fit() || !std::ranges::all_of(gradients_, fits_kernel)) return {};
  return norm_.add(kNormMargin).div_(max_norm_).clamp_min_(1).to(at::kFloat);
}

at::Tensor clip_gradient_norm(Training& training, const std::vector<at::Tensor>& parameters,
                              double max_norm, double norm_type) {
  if (std::isnan(max_norm) || std::isnan(norm_type) || max_norm < 0 || norm_type <= 0) {
    fail("cannot clip to a {}-norm of {}: the type must be above 0, and the limit at least 0",
         norm_type, max_norm);
  }
  training.follow_lists();
  if (training.state().window_is_open()) return at::zeros({}, at::kDouble);
  const NormClip clip(training.models(), with_gradients(training, parameters), max_norm, norm_type);
  // An infinite limit only asks for the norm.
  if (std::isfinite(max_norm)) clip.apply();
  training.models().accept_gradients();
  return clip.norm();
}

void clip_gradient_values(Training& training, const std::vector<at::Tensor>& parameters,
                          double limit) {
  if (std::isnan(limit) || limit < 0) {
    fail("cannot clip to the value {}: it must be at least 0", limit);
  }
  if (training.state().window_is_open()) return;
  const core::Traced traced(core::Activity::kOptimizer, "clipping");
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& tensor : with_gradients(training, parameters)) {
    if (tensor.grad().is_sparse()) tensor.mutable_grad() = tensor.grad().coalesce();
    gradients.push_back(tensor.grad());
  }
  // Clamping would hide an overflow from the loss scaler.
  clamp(gradients, limit, /*keeps_overflows=*/training.scaler() != nullptr);
  training.models().accept_gradients();
}

}  // namespace muster::detail

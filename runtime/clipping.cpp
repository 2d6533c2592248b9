#include "runtime/clipping.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <cmath>
#include <unordered_set>

#include "settings/fail.h"

namespace muster::detail {
namespace {

/// The norms of short runs of the gradient, in float64. One float32 sum over millions of elements
/// would lose digits, and lose different ones at different rank counts.
std::vector<at::Tensor> partial_norms(const at::Tensor& gradient, double norm_type) {
  constexpr std::int64_t kRun = 1024;
  const at::Tensor flat =
      (gradient.is_sparse() ? gradient.coalesce().values() : gradient).reshape(-1);
  const std::int64_t whole_runs = flat.numel() / kRun * kRun;
  const at::ScalarType wide = at::promote_types(flat.scalar_type(), at::kFloat);
  std::vector<at::Tensor> norms;
  for (const at::Tensor& runs : {flat.narrow(0, 0, whole_runs).view({whole_runs / kRun, kRun}),
                                 flat.slice(0, whole_runs).unsqueeze(0)}) {
    if (runs.numel() == 0) continue;
    norms.push_back(at::linalg_vector_norm(runs, norm_type, 1, false, wide).to(at::kDouble));
  }
  return norms;
}

/// The trained tensors that have a gradient, each once.
std::vector<at::Tensor> with_gradients(Training& training,
                                       const std::vector<at::Tensor>& parameters) {
  training.complete_gradients();
  std::vector<at::Tensor> found;
  std::unordered_set<const void*> seen;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor trained = training.models().trained_tensor(parameter);
    if (trained.grad().defined() && seen.insert(trained.unsafeGetTensorImpl()).second) {
      found.push_back(trained);
    }
  }
  return found;
}

double total_norm(const PreparedModels& models, const std::vector<at::Tensor>& trained,
                  double norm_type) {
  const bool is_largest = std::isinf(norm_type);
  at::Tensor total = at::zeros({}, at::device(models.communicator().device()).dtype(at::kDouble));
  const auto add_those = [&](bool sharded) {
    for (const at::Tensor& tensor : trained) {
      if (models.is_shard(tensor) != sharded) continue;
      for (const at::Tensor& norms : partial_norms(tensor.grad(), norm_type)) {
        total = is_largest ? total.maximum(norms.max().to(total.device()))
                           : total.add(norms.pow(norm_type).sum());
      }
    }
  };
  // Each replica's shards count once, and so does a gradient that every rank has whole.
  if (const auto groups = models.shard_groups()) {
    add_those(/*sharded=*/true);
    models.communicator().run(core::all_reduce("clipping gradients", total,
                                               is_largest ? Reduction::kMax : Reduction::kSum)
                                  .within(*groups));
  }
  add_those(/*sharded=*/false);
  return is_largest ? total.item<double>() : std::pow(total.item<double>(), 1 / norm_type);
}

}  // namespace

double clip_gradient_norm(Training& training, const std::vector<at::Tensor>& parameters,
                          double max_norm, double norm_type) {
  if (std::isnan(max_norm) || std::isnan(norm_type) || max_norm < 0 || norm_type <= 0) {
    fail("cannot clip to a {}-norm of {}: the type must be above 0, and the limit at least 0",
         norm_type, max_norm);
  }
  if (training.window().is_open()) return 0;
  const core::Traced traced(core::Activity::kOptimizer, "clipping");
  const c10::NoGradGuard no_grad;
  const std::vector<at::Tensor> trained = with_gradients(training, parameters);
  const double norm = total_norm(training.models(), trained, norm_type);

  // The same margin as LibTorch's own function.
  const double scale = max_norm / (norm + 1e-6);
  if (scale < 1 || std::isnan(norm)) {
    for (const at::Tensor& tensor : trained) tensor.grad().mul_(scale);
  }
  return norm;
}

void clip_gradient_values(Training& training, const std::vector<at::Tensor>& parameters,
                          double limit) {
  if (std::isnan(limit) || limit < 0) {
    fail("cannot clip to the value {}: it must be at least 0", limit);
  }
  if (training.window().is_open()) return;
  const core::Traced traced(core::Activity::kOptimizer, "clipping");
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& tensor : with_gradients(training, parameters)) {
    if (tensor.grad().is_sparse()) tensor.mutable_grad() = tensor.grad().coalesce();
    const at::Tensor values = tensor.grad().is_sparse() ? tensor.grad()._values() : tensor.grad();
    // Clamping would hide an overflow from the loss scaler, unless that is a NaN.
    constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
    if (training.scaler() != nullptr) values.nan_to_num_(kNan, kNan, kNan);
    values.clamp_(-limit, limit);
  }
}

}  // namespace muster::detail

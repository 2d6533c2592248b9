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

}  // namespace

double clip_gradient_norm(PreparedModels& models, const std::vector<at::Tensor>& parameters,
                          double max_norm, double norm_type) {
  if (std::isnan(max_norm) || std::isnan(norm_type) || max_norm < 0 || norm_type <= 0) {
    fail("cannot clip to a {}-norm of {}: the type must be above 0, and the limit at least 0",
         norm_type, max_norm);
  }
  const c10::NoGradGuard no_grad;
  models.settle_gradients();
  std::vector<at::Tensor> gradients;
  std::unordered_set<const void*> seen;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor trained = models.trained_tensor(parameter);
    if (trained.grad().defined() && seen.insert(trained.unsafeGetTensorImpl()).second) {
      gradients.push_back(trained.grad());
    }
  }

  const bool is_largest = std::isinf(norm_type);
  at::Tensor total = at::zeros({}, at::device(models.communicator().device()).dtype(at::kDouble));
  for (const at::Tensor& gradient : gradients) {
    for (const at::Tensor& norms : partial_norms(gradient, norm_type)) {
      total = is_largest ? total.maximum(norms.max()) : total.add(norms.pow(norm_type).sum());
    }
  }
  // Under DDP every rank has the whole gradient already.
  if (models.job().settings.use_fsdp) {
    models.communicator().run(core::all_reduce("clipping gradients", total,
                                               is_largest ? Reduction::kMax : Reduction::kSum));
  }
  const double norm =
      is_largest ? total.item<double>() : std::pow(total.item<double>(), 1 / norm_type);

  // The same margin as LibTorch's own function.
  const double scale = max_norm / (norm + 1e-6);
  if (scale < 1 || std::isnan(norm)) {
    for (const at::Tensor& gradient : gradients) gradient.mul_(scale);
  }
  return norm;
}

}  // namespace muster::detail

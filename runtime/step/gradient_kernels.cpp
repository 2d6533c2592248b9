#include "runtime/step/gradient_kernels.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_clamp_max.h>
#include <ATen/ops/_foreach_clamp_min.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <limits>
#include <map>

#include "core/tensor/operator_call.h"

namespace muster::detail {
namespace {

using TensorList = std::vector<at::Tensor>;

/// Lists that a `_foreach` operator takes in one go. One tensor of another type, or with gaps,
/// would make it take a whole list a tensor at a time. Empty tensors are left out.
std::vector<TensorList> foreach_lists(const TensorList& gradients) {
  using Kind = std::tuple<c10::DeviceType, c10::DeviceIndex, at::ScalarType, bool>;
  std::map<Kind, TensorList> by_kind;
  for (const at::Tensor& gradient : gradients) {
    const at::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
    if (values.numel() == 0) continue;
    by_kind[{values.device().type(), values.device().index(), values.scalar_type(),
             values.is_non_overlapping_and_dense()}]
        .push_back(values);
  }
  std::vector<TensorList> lists;
  lists.reserve(by_kind.size());
  for (auto& [kind, list] : by_kind) lists.push_back(std::move(list));
  return lists;
}

/// A vector of norms of parts, which together are all elements of the list.
at::Tensor partial_norms(const TensorList& list, double norm_type) {
  const at::ScalarType wide = at::promote_types(list.front().scalar_type(), at::kFloat);
  // A GPU adds in a tree, which keeps the digits.
  if (!list.front().is_cpu()) return at::stack(at::_foreach_norm(list, norm_type, wide));
  // The CPU's float32 sum over millions of elements would lose digits, and lose different ones at
  // different rank counts.
  constexpr std::int64_t kRun = 1024;
  TensorList norms;
  for (const at::Tensor& tensor : list) {
    const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
    const auto add_runs = [&](std::int64_t first, std::int64_t runs, std::int64_t length) {
      if (runs == 0 || length == 0) return;
      norms.push_back(at::linalg_vector_norm(
          dense.as_strided({runs, length}, {length, 1}, dense.storage_offset() + first), norm_type,
          1, /*keepdim=*/false, wide));
    };
    const std::int64_t rest = dense.numel() % kRun;
    add_runs(0, dense.numel() / kRun, kRun);
    add_runs(dense.numel() - rest, 1, rest);
  }
  return at::cat(norms);
}

}  // namespace

at::Tensor norm_power(const TensorList& gradients, double norm_type, c10::Device place) {
  const core::NoInterception own_operators;
  TensorList coalesced = gradients;
  for (at::Tensor& gradient : coalesced) {
    if (gradient.is_sparse()) gradient = gradient.coalesce();
  }
  const bool is_largest = std::isinf(norm_type);
  at::Tensor total;
  for (const TensorList& list : foreach_lists(coalesced)) {
    const at::Tensor norms = partial_norms(list, norm_type).to(at::kDouble);
    const at::Tensor own = (is_largest ? norms.max() : norms.pow(norm_type).sum()).to(place);
    if (!total.defined()) {
      total = own;
    } else {
      total = is_largest ? total.maximum(own) : total.add(own);
    }
  }
  return total.defined() ? total : at::zeros({}, at::device(place).dtype(at::kDouble));
}

void multiply(const TensorList& gradients, double factor) {
  const core::NoInterception own_operators;
  // Given as a plain number, the CPU's kernel would round it to a half gradient's type first.
  const at::Tensor wide = at::native::wrapped_scalar_tensor(factor);
  for (const TensorList& list : foreach_lists(gradients)) {
    if (list.front().is_cpu()) {
      for (const at::Tensor& gradient : list) gradient.mul_(wide);
    } else {
      at::_foreach_mul_(list, factor);
    }
  }
}

void multiply(const TensorList& gradients, const at::Tensor& factor) {
  const core::NoInterception own_operators;
  for (const TensorList& list : foreach_lists(gradients)) {
    if (!at::isReducedFloatingType(list.front().scalar_type())) {
      at::_foreach_mul_(list, factor.to(list.front().scalar_type()));
      continue;
    }
    // A list's factor must be of its type, which would round it, or make it zero. A factor with as
    // many dimensions as the gradient keeps its own type.
    const at::Tensor wide = factor.to(at::kFloat);
    for (const at::Tensor& gradient : list) {
      gradient.mul_(wide.view(std::vector<std::int64_t>(gradient.sizes().size(), 1)));
    }
  }
}

void clamp(const TensorList& gradients, double limit, bool keeps_overflows) {
  const core::NoInterception own_operators;
  for (const TensorList& list : foreach_lists(gradients)) {
    if (!list.front().is_cpu()) {
      // Zero times an infinity is a NaN.
      if (keeps_overflows) at::_foreach_add_(list, list, /*alpha=*/0);
      at::_foreach_clamp_min_(list, -limit);
      at::_foreach_clamp_max_(list, limit);
      continue;
    }
    // On the CPU it is passes over memory that count, and not launches.
    constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
    for (const at::Tensor& gradient : list) {
      if (keeps_overflows) gradient.nan_to_num_(kNan, kNan, kNan);
      gradient.clamp_(-limit, limit);
    }
  }
}

}  // namespace muster::detail

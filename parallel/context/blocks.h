#pragma once

#include <ATen/core/Tensor.h>

#include <array>

// Attention of some queries to some keys, in a form that can be merged with that to other keys.
namespace muster::cp {

struct AttentionBlock {
  /// [rows, heads, length, width]. A head of keys may serve a group of queries.
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  /// Added to the scores. It may be undefined.
  at::Tensor bias;
  /// For queries and keys of the same positions.
  bool is_causal = false;
  double scale = 1;
  double dropout = 0;
  /// Of its dropout.
  std::uint64_t seed = 0;

  /// If not, its scores are all held at once.
  bool has_fused_kernel() const;

  /// The output and the log-sum-exp. That is minus infinity for a query that sees no key.
  std::pair<at::Tensor, at::Tensor> forward() const;
  /// This block's share of the gradients of the query, the key and the value. The arguments are
  /// those of the whole attention, for these queries.
  std::array<at::Tensor, 3> backward(const at::Tensor& gradient, const at::Tensor& output,
                                     const at::Tensor& log_sum_exp) const;
};

}  // namespace muster::cp

#pragma once

#include <array>

#include "core/comm/process_group.h"
#include "core/layout/partition.h"

// Note [Ring attention]
// Queries stay where they are. Keys and values go round the ranks, each of which passes them on
// while it attends to them, and merges the results by their log-sum-exp. In the backward pass their
// gradients follow them round, and are home again at its end.
namespace muster::cp {

/// One call of attention. The ranks that have queries have keys too, and only they take part.
struct Ring {
  core::ProcessGroup* ranks = nullptr;
  /// Who has each position.
  core::Partition queries;
  core::Partition keys;
  bool is_causal = false;
  double scale = 1;
  double dropout = 0;
  /// Alike on all ranks.
  std::uint64_t seed = 0;

  /// This rank's positions of each, as [rows, heads, length, width]. The mask has four dimensions,
  /// with this rank's queries or one, and all keys or one. It may be undefined.
  struct Operands {
    at::Tensor query;
    at::Tensor key;
    at::Tensor value;
    at::Tensor mask;
  };

  /// Collective. The output and the log-sum-exp.
  std::pair<at::Tensor, at::Tensor> forward(const Operands& own) const;
  /// Collective. The gradients of the query, the key and the value.
  std::array<at::Tensor, 3> backward(const Operands& own, const at::Tensor& gradient,
                                     const at::Tensor& output, const at::Tensor& log_sum_exp) const;
};

}  // namespace muster::cp

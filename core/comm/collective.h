#pragma once

#include <ATen/core/Tensor.h>
#include <muster/options.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>
#include "core/range.h"

namespace muster::core {

/// One operation that all ranks of a group take part in. Make it with the functions below.
struct Collective {
  enum class Kind : std::uint8_t {
    kBarrier,
    kBroadcast,
    kTransfer,
    kAllGather,
    kAllReduce,
    kReduceScatter,
    kAllToAll
  };

  Kind kind = Kind::kBarrier;
  /// What the caller is doing, as in "saving 'h.0.weight'". Ranks must agree on this too, so that
  /// two operations of the same size cannot be mistaken for each other.
  std::string tag;
  at::Tensor data;
  at::Tensor result;
  Reduction reduction = Reduction::kSum;
  int source = 0;
  int destination = 0;
  bool accumulate = false;
  /// For an all-to-all: how many elements each rank sends to each, with a row for each sender.
  std::vector<std::int64_t> counts;
  bool is_between_hosts = false;
  bool may_round = false;
  bool follows_previous = false;
  std::function<void()> prelude;

  /// For one that uses the result of the collective that was started last, in another group, and
  /// has not been waited for. Within a group they run in order anyway.
  Collective after_previous() &&;
  /// For CPU ranks. `work` runs just before it, on the thread that runs collectives, so no rank
  /// gets past it until all have done theirs.
  Collective after(std::function<void()> work) &&;
  /// For an all-reduce of a few values on the CPU. It waits for the other ranks' hosts, and not for
  /// what their devices or its own have yet to do.
  Collective between_hosts() &&;
  /// If `allowed`, a reduction of fp16 or bf16 may round its partial sums to their type, where it
  /// would otherwise send float32. A reduce-scatter may then change `data`.
  Collective rounding(bool allowed) &&;

  // Where an all-to-all's message lies in the sender's `data`, and in the receiver's `result`.
  Range sent(int from, int to, int ranks) const;
  Range received(int from, int to, int ranks) const;

  /// Everything that must be equal on all ranks, in words.
  std::string describe() const;
  /// Throws unless a back end can run it on that many ranks, which compute on that device.
  void check(int rank, int ranks, c10::Device device) const;
};

// Tensors must be contiguous, and have the same shape and type on all ranks.

Collective barrier(std::string tag);
Collective broadcast(std::string tag, at::Tensor data, int source);
/// Copies one rank's `data` to one other's. The rest leave theirs untouched.
Collective transfer(std::string tag, at::Tensor data, int source, int destination);
/// `data` is one equal part per rank. Each fills its own beforehand, and gets the others.
Collective all_gather(std::string tag, at::Tensor data);
/// In place. All ranks get the same bits.
Collective all_reduce(std::string tag, at::Tensor data, Reduction reduction);
/// `data` is one equal part per rank. Each gets the reduction of its part in, or added to,
/// `result`.
Collective reduce_scatter(std::string tag, at::Tensor data, at::Tensor result, Reduction reduction,
                          bool accumulate = false);
/// `data` has this rank's messages to all ranks, end to end, and `result` gets theirs to it. The
/// lengths may differ, and `counts` is the same on all ranks.
Collective all_to_all(std::string tag, at::Tensor data, at::Tensor result,
                      std::vector<std::int64_t> counts);

}  // namespace muster::core

#pragma once

#include "runtime/planning/step_trace.h"

namespace muster::planning {

/// What tensor parallelism leaves to its fullest rank, as shares of the whole.
struct WeightShares {
  WeightShares(const Outline& model, int ranks, std::int64_t head_width);

  std::vector<double> shares;
  /// The dimension along which each is sliced.
  std::vector<std::int64_t> dims;
  bool slices_any = false;
};

/// The same for a step, found by following the slices through it.
struct StepShares {
  StepShares(const StepTrace& trace, const WeightShares& weights);

  std::vector<double> of_buffers;
  double flop = 0;
  /// The bytes that operators read and write: of activations, and of weights and their gradients.
  double activation_traffic = 0;
  double weight_traffic = 0;
  /// Those that are all-reduced or all-gathered, and in how many calls.
  double exchanged_bytes = 0;
  double exchanges = 0;
  /// The activations that the backward pass starts with.
  double saved_bytes = 0;
  /// Of the largest attention, and of all.
  double largest_key_bytes = 0;
  double key_bytes = 0;
};

}  // namespace muster::planning

#pragma once

#include "runtime/planning/candidates.h"
#include "runtime/planning/slices.h"

// A rank's memory, found by playing a strategy over one process's trace.
namespace muster::planning {

/// The bytes of a rank's part of the model, before FSDP divides it.
struct ModelBytes {
  double stored = 0;
  double trained = 0;
  /// Quantised weights, once expanded.
  double expanded = 0;
};
/// For a mean stage.
ModelBytes model_bytes(const Outline& model, const Candidate& candidate,
                       const WeightShares& shares);

struct Peak {
  MemoryUse use;
  std::uint64_t host_bytes = 0;
  std::uint64_t disk_bytes = 0;
};

struct PeakInputs {
  const Outline& model;
  const TrainingStep& step;
  const Candidate& candidate;
  const WeightShares& weight_shares;
  const StepTrace& trace;
  const StepShares& shares;
};

/// Of the fullest rank.
Peak predict_peak(const PeakInputs& inputs);

/// Quick, and no more than that. `saved_bytes` is as in `StepShares`.
double least_peak(const Candidate& candidate, const ModelBytes& bytes, double optimizer_tensors,
                  double saved_bytes);

}  // namespace muster::planning

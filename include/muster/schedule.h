#pragma once

#include <cstdint>
#include <vector>

namespace muster {

/// One thing that a rank of a pipeline does.
struct ScheduleAction {
  /// Which pass it is.
  enum class Kind : std::uint8_t {
    kForward,
    kBackward,
    /// The gradients of the weights. If a schedule has these, its backward passes leave them out.
    kWeights,
  };

  /// Which pass it is.
  Kind kind = Kind::kForward;
  /// Of P ranks, stage S is on rank S % P.
  int stage = 0;
  /// From 0.
  int microbatch = 0;

  /// Field by field.
  bool operator==(const ScheduleAction&) const = default;
};

/// For each rank of a pipeline, what it does in a step, in order.
using Schedule = std::vector<std::vector<ScheduleAction>>;

/// The schedules that Muster has.
enum class ScheduleKind : std::uint8_t {
  /// One forward pass, one backward pass.
  k1F1B,
  /// The same with two stages on each rank, which halves the time that ranks wait.
  kInterleaved,
  /// Ranks compute the gradients of their weights when they would otherwise wait.
  kZeroBubble,
};

/// `stages` must be a multiple of `ranks`. No rank holds the activations of more micro-batches than
/// a number that depends on those two alone.
Schedule make_schedule(ScheduleKind kind, int ranks, int stages, int microbatches);

/// Throws unless the schedule does each pass once, on the right rank, and cannot deadlock.
void check_schedule(const Schedule& schedule, int stages, int microbatches);

}  // namespace muster

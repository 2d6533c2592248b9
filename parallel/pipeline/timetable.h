#pragma once

#include <muster/schedule.h>

#include <string>

// Note [The order of a pipeline's messages]
// A send waits for its receive, and a rank's collectives run in order. So the messages of a step
// get one order for all ranks: that of the moments at which they would be ready if each pass took
// its usual time. Both ranks start a message at that place among their own actions. Whatever the
// real times are, the earliest message that is not done can then always be done.
namespace muster::pp {

struct Instruction {
  enum class Kind : std::uint8_t { kRun, kSend, kReceive };

  Kind kind = Kind::kRun;
  /// For a message, the one that it comes from.
  ScheduleAction action;

  /// The stage that a message goes to.
  int destination() const {
    return action.stage + (action.kind == ScheduleAction::Kind::kForward ? 1 : -1);
  }
};

struct Timetable {
  /// For one rank.
  std::vector<Instruction> instructions;
  /// Whether backward passes leave the gradients of weights for later.
  bool splits_backward = false;
};

/// Checks the schedule. Unless it `trains`, that has forward passes alone.
Timetable make_timetable(const Schedule& schedule, int stages, int microbatches, int rank,
                         bool trains = true);

/// As in "the forward pass of micro-batch 2 on stage 1".
std::string describe(const ScheduleAction& action);

}  // namespace muster::pp

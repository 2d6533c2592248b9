#include "parallel/pipeline/timetable.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>

#include "base/fail.h"

namespace muster::pp {
namespace {

using Kind = ScheduleAction::Kind;
using ActionKey = std::tuple<Kind, int, int>;

ActionKey key_of(const ScheduleAction& action) {
  return {action.kind, action.stage, action.microbatch};
}

/// Returns whether it has the gradients of weights apart.
bool require_complete(const Schedule& schedule, int stages, int microbatches, bool trains) {
  const auto ranks = static_cast<int>(schedule.size());
  std::set<ActionKey> seen;
  bool splits = false;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const ScheduleAction& action : schedule[rank]) {
      if (action.stage < 0 || action.stage >= stages || action.stage % ranks != rank ||
          action.microbatch < 0 || action.microbatch >= microbatches) {
        fail(
            "the schedule gives rank {} {}, but there are {} micro-batches and {} stages, and "
            "stage "
            "S is on rank S % {}",
            rank, describe(action), microbatches, stages, ranks);
      }
      if (!seen.insert(key_of(action)).second) fail("the schedule has {} twice", describe(action));
      splits |= action.kind == Kind::kWeights;
    }
  }
  for (int kind = 0; kind < (trains ? 2 : 1) + (splits ? 1 : 0); ++kind) {
    for (int index = 0; index < stages * microbatches; ++index) {
      const ScheduleAction action{static_cast<Kind>(kind), index % stages, index / stages};
      if (!seen.contains(key_of(action))) fail("the schedule lacks {}", describe(action));
    }
  }
  return splits;
}

/// What must have ended before it starts.
std::optional<ScheduleAction> prerequisite_of(const ScheduleAction& action, int stages) {
  const auto [kind, stage, microbatch] = action;
  if (kind == Kind::kWeights) return {{Kind::kBackward, stage, microbatch}};
  if (kind == Kind::kBackward) {
    return stage + 1 == stages ? ScheduleAction{Kind::kForward, stage, microbatch}
                               : ScheduleAction{kind, stage + 1, microbatch};
  }
  if (stage == 0) return std::nullopt;
  return {{kind, stage - 1, microbatch}};
}

struct Times {
  std::int64_t start;
  std::int64_t end;
};

std::map<ActionKey, Times> play_through(const Schedule& schedule, int stages, bool splits) {
  std::map<ActionKey, Times> times;
  std::vector<std::size_t> done(schedule.size());
  for (std::size_t before = 1; std::exchange(before, times.size()) != times.size();) {
    for (std::size_t rank = 0; rank < schedule.size(); ++rank) {
      for (std::size_t& next = done[rank]; next < schedule[rank].size(); ++next) {
        const ScheduleAction& action = schedule[rank][next];
        std::int64_t start = next > 0 ? times.at(key_of(schedule[rank][next - 1])).end : 0;
        if (const auto needed = prerequisite_of(action, stages)) {
          const auto found = times.find(key_of(*needed));
          if (found == times.end()) break;
          start = std::max(start, found->second.end);
        }
        times[key_of(action)] = {start,
                                 start + (action.kind == Kind::kBackward && !splits ? 2 : 1)};
      }
    }
  }
  std::vector<std::string> stalls;
  for (std::size_t rank = 0; rank < schedule.size(); ++rank) {
    if (done[rank] == schedule[rank].size()) continue;
    const ScheduleAction& action = schedule[rank][done[rank]];
    stalls.push_back(fmt::format("rank {} cannot start {} before {}", rank, describe(action),
                                 describe(prerequisite_of(action, stages).value())));
  }
  if (!stalls.empty()) fail("the schedule would deadlock:\n  {}", fmt::join(stalls, "\n  "));
  return times;
}

}  // namespace

Timetable make_timetable(const Schedule& schedule, int stages, int microbatches, int rank,
                         bool trains) {
  const auto ranks = static_cast<int>(schedule.size());
  Timetable timetable{.splits_backward = require_complete(schedule, stages, microbatches, trains)};
  // See Note [The order of a pipeline's messages]. At one moment, they come before an action.
  std::map<std::pair<std::int64_t, int>, Instruction> by_time;
  for (const auto& [key, times] : play_through(schedule, stages, timetable.splits_backward)) {
    const ScheduleAction action{std::get<0>(key), std::get<1>(key), std::get<2>(key)};
    const int source = action.stage % ranks;
    if (source == rank) by_time[{times.start, ranks}] = {Instruction::Kind::kRun, action};
    const Instruction message{
        source == rank ? Instruction::Kind::kSend : Instruction::Kind::kReceive, action};
    const int next = message.destination();
    if (action.kind != Kind::kWeights && next >= 0 && next < stages &&
        (source == rank || next % ranks == rank)) {
      by_time[{times.end, source}] = message;
    }
  }
  for (const auto& [time, instruction] : by_time) timetable.instructions.push_back(instruction);
  return timetable;
}

std::string describe(const ScheduleAction& action) {
  constexpr std::array kPasses = {"the forward pass", "the backward pass",
                                  "the weights' gradients"};
  return fmt::format("{} of micro-batch {} on stage {}",
                     kPasses.at(static_cast<std::size_t>(action.kind)), action.microbatch,
                     action.stage);
}

}  // namespace muster::pp

void muster::check_schedule(const Schedule& schedule, int stages, int microbatches) {
  if (schedule.empty()) fail("the schedule has no ranks");
  pp::make_timetable(schedule, stages, microbatches, 0);
}

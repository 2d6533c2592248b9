#include <muster/schedule.h>

#include <algorithm>
#include <deque>
#include <limits>

#include "base/fail.h"

namespace muster {
namespace {

using Pass = ScheduleAction::Kind;

/// Plays a step through, with each rank doing at each moment the first of these that it can: its
/// next forward pass unless it holds too many, its next backward pass, or gradients of weights.
/// So the result cannot deadlock.
class ScheduleMaker {
 public:
  ScheduleMaker(bool splits, int ranks, int stages, int microbatches)
      : splits_(splits),
        stages_(stages),
        microbatches_(microbatches),
        ranks_(ranks),
        ends_(2 * static_cast<std::size_t>(stages) * microbatches, kNever) {
    const int chunks = stages / ranks;
    for (int rank = 0; rank < ranks; ++rank) {
      Rank& own = ranks_[rank];
      const int later = ranks - 1 - rank;
      own.max_held = chunks == 1 ? later + 1 : ((chunks - 1) * ranks) + (2 * later) + 1;
      // A group of as many micro-batches as there are ranks goes through each stage in turn.
      for (int first = 0; first < microbatches; first += ranks) {
        for (int chunk = 0; chunk < chunks; ++chunk) {
          for (int index = first; index < std::min(first + ranks, microbatches); ++index) {
            own.forward.push_back({Pass::kForward, (chunk * ranks) + rank, index});
            own.backward.push_back({Pass::kBackward, ((chunks - 1 - chunk) * ranks) + rank, index});
          }
        }
      }
    }
  }

  Schedule run() && {
    Schedule schedule(ranks_.size());
    const auto has_work = [](const Rank& rank) {
      return !rank.backward.empty() || !rank.weights.empty();
    };
    for (int now = 0; std::ranges::any_of(ranks_, has_work); ++now) {
      for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
        if (ranks_[rank].busy_until <= now) start_next(ranks_[rank], now, schedule[rank]);
      }
    }
    return schedule;
  }

 private:
  static constexpr int kNever = std::numeric_limits<int>::max();

  struct Rank {
    std::deque<ScheduleAction> forward;
    std::deque<ScheduleAction> backward;
    std::deque<ScheduleAction> weights;
    /// Of forward passes that wait for their backward ones.
    int max_held = 0;
    int busy_until = 0;
  };

  int& end_of(Pass pass, int stage, int microbatch) {
    return ends_[(((static_cast<std::size_t>(stage) * microbatches_) + microbatch) * 2) +
                 (pass == Pass::kForward ? 0 : 1)];
  }

  bool is_ready(const std::deque<ScheduleAction>& queue, int now) {
    if (queue.empty()) return false;
    const auto [pass, stage, microbatch] = queue.front();
    if (pass == Pass::kForward) return stage == 0 || end_of(pass, stage - 1, microbatch) <= now;
    return (stage + 1 == stages_ ? end_of(Pass::kForward, stage, microbatch)
                                 : end_of(pass, stage + 1, microbatch)) <= now;
  }

  void start_next(Rank& rank, int now, std::vector<ScheduleAction>& actions) {
    const auto held = std::ssize(rank.backward) - std::ssize(rank.forward);
    // What waits for the gradients of its weights counts too, against what the first rank holds.
    const bool has_room =
        held < rank.max_held && held + std::ssize(rank.weights) < ranks_.front().max_held;
    std::deque<ScheduleAction>* queue = &rank.weights;
    if (has_room && is_ready(rank.forward, now)) {
      queue = &rank.forward;
    } else if (is_ready(rank.backward, now)) {
      queue = &rank.backward;
    }
    if (queue->empty()) return;
    const auto [pass, stage, microbatch] = actions.emplace_back(queue->front());
    queue->pop_front();
    rank.busy_until = now + (pass == Pass::kBackward && !splits_ ? 2 : 1);
    if (pass != Pass::kWeights) end_of(pass, stage, microbatch) = rank.busy_until;
    if (pass == Pass::kBackward && splits_) {
      rank.weights.push_back({Pass::kWeights, stage, microbatch});
    }
  }

  bool splits_;
  int stages_;
  int microbatches_;
  std::vector<Rank> ranks_;
  std::vector<int> ends_;
};

}  // namespace

Schedule make_schedule(ScheduleKind kind, int ranks, int stages, int microbatches) {
  if (ranks < 1 || stages < ranks || stages % ranks != 0 || microbatches < 1) {
    fail(
        "there is no schedule for {} stages on {} ranks and {} micro-batches; each must be 1 or "
        "more, and the stages a multiple of the ranks",
        stages, ranks, microbatches);
  }
  return ScheduleMaker(kind == ScheduleKind::kZeroBubble, ranks, stages, microbatches).run();
}

}  // namespace muster

// A pipeline's schedules and cuts, with no ranks.

#include <muster/schedule.h>

#include <random>

#include "parallel/pipeline/balance.h"
#include "parallel/pipeline/timetable.h"
#include "tests/support/matchers.h"

namespace muster::test {
namespace {

using enum ScheduleAction::Kind;

constexpr std::array kScheduleKinds = {ScheduleKind::k1F1B, ScheduleKind::kInterleaved,
                                       ScheduleKind::kZeroBubble};

std::string letters_of(const std::vector<ScheduleAction>& actions) {
  std::string letters;
  for (const ScheduleAction& action : actions) {
    letters += "FBW"[static_cast<int>(action.kind)] + std::to_string(action.microbatch);
  }
  return letters;
}

/// Of the micro-batches whose activations a rank still needs.
int most_held(const std::vector<ScheduleAction>& actions, ScheduleAction::Kind frees) {
  int held = 0;
  int most = 0;
  for (const ScheduleAction& action : actions) {
    held += (action.kind == kForward ? 1 : 0) - (action.kind == frees ? 1 : 0);
    most = std::max(most, held);
  }
  return most;
}

/// Carries the timetables out with sends that wait for their receives. Returns whether all end.
bool ends_with_blocking_sends(const Schedule& schedule, int stages, int microbatches) {
  const auto ranks = static_cast<int>(schedule.size());
  std::vector<std::deque<pp::Instruction>> left;
  for (int rank = 0; rank < ranks; ++rank) {
    const auto own = pp::make_timetable(schedule, stages, microbatches, rank).instructions;
    left.emplace_back(own.begin(), own.end());
  }
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (std::deque<pp::Instruction>& own : left) {
      if (own.empty() || own.front().kind == pp::Instruction::Kind::kReceive) continue;
      if (own.front().kind == pp::Instruction::Kind::kSend) {
        std::deque<pp::Instruction>& peer = left[own.front().destination() % ranks];
        if (peer.empty() || peer.front().action != own.front().action) continue;
        peer.pop_front();
      }
      own.pop_front();
      has_moved = true;
    }
  }
  return std::ranges::all_of(left, &std::deque<pp::Instruction>::empty);
}

TEST(Schedule, OneForwardOneBackwardIsThatOfThePaper) {
  const Schedule schedule = make_schedule(ScheduleKind::k1F1B, 3, 3, 4);
  EXPECT_EQ(letters_of(schedule[0]), "F0F1F2B0F3B1B2B3");
  EXPECT_EQ(letters_of(schedule[1]), "F0F1B0F2B1F3B2B3");
  EXPECT_EQ(letters_of(schedule[2]), "F0B0F1B1F2B2F3B3");
}

TEST(Schedule, ZeroBubbleLeavesTheLastStagesWeightsForTheEnd) {
  const Schedule schedule = make_schedule(ScheduleKind::kZeroBubble, 2, 2, 3);
  EXPECT_EQ(letters_of(schedule[1]), "F0B0F1B1W0F2B2W1W2");
}

TEST(Schedule, NoneDeadlocksOrHoldsMoreForMoreMicrobatches) {
  for (const ScheduleKind kind : kScheduleKinds) {
    for (int shape = 0; shape < 5 * 3; ++shape) {
      const int ranks = 2 + (shape % 5);
      const int stages = ranks * (1 + (shape / 5));
      for (const int microbatches : {1, 2, 3, 5, 7, 8, 13, 40}) {
        SCOPED_TRACE(testing::Message() << static_cast<int>(kind) << " " << ranks << " " << stages
                                        << " " << microbatches);
        const Schedule schedule = make_schedule(kind, ranks, stages, microbatches);
        ASSERT_TRUE(ends_with_blocking_sends(schedule, stages, microbatches));
        for (const std::vector<ScheduleAction>& actions : schedule) {
          ASSERT_LE(most_held(actions, kind == ScheduleKind::kZeroBubble ? kWeights : kBackward),
                    stages == ranks ? ranks : stages + ranks);
        }
      }
    }
  }
}

TEST(Schedule, AWrongOneIsRefusedWithItsFault) {
  const auto check = [](Schedule schedule) {
    return [schedule = std::move(schedule)] { check_schedule(schedule, 2, 1); };
  };
  const std::vector<ScheduleAction> last = {{kForward, 1, 0}, {kBackward, 1, 0}};
  EXPECT_NO_THROW(check({{{kForward, 0, 0}, {kBackward, 0, 0}}, last})());
  EXPECT_THAT(check({{{kBackward, 0, 0}, {kForward, 0, 0}}, last}),
              fails_with("deadlock", "rank 0 cannot start the backward pass",
                         "rank 1 cannot start the forward pass"));
  EXPECT_THAT(check({{{kForward, 0, 0}}, last}), fails_with("lacks the backward pass"));
  EXPECT_THAT(check({{{kForward, 0, 0}, {kForward, 0, 0}}, last}), fails_with("twice"));
  EXPECT_THAT(check({last, last}), fails_with("gives rank 0", "stage 1"));
  EXPECT_THAT([] { make_schedule(ScheduleKind::k1F1B, 2, 3, 1); }, fails_with("multiple"));
}

TEST(Balance, NoOtherCutsMakeTheDearestStageCheaper) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (int round = 0; round < 200; ++round) {
    std::vector<Layer> layers(8);
    for (Layer& layer : layers) layer.cost = 1.0 + static_cast<double>(random() % 20);
    const auto dearest = [&](const pp::Cuts& cuts) {
      std::array<double, 3> costs{};
      for (std::size_t i = 0; i < layers.size(); ++i) {
        costs.at(std::ranges::upper_bound(cuts, i) - cuts.begin() - 1) += layers[i].cost;
      }
      return std::ranges::max(costs);
    };
    const double found = dearest(pp::balanced_cuts(layers, 3));
    for (std::size_t second = 1; second < 7; ++second) {
      for (std::size_t third = second + 1; third < 8; ++third) {
        ASSERT_LE(found, dearest({0, second, third, 8}));
      }
    }
  }
}

}  // namespace
}  // namespace muster::test

#include "runtime/step/step_state.h"

#include "tests/support/matchers.h"

namespace muster::test {
namespace {

using Phase = detail::StepState::Phase;

class StepStates : public testing::Test {
 protected:
  void begin_batch() { state.begin_batch(state.is_one_batch_short()); }
  void backward() {
    ++passes;
    state.note_pass();
  }

  std::uint64_t passes = 0;
  detail::StepState state{3, [this] { return passes; }};
};

TEST_F(StepStates, AWindowAwaitsBatchesUntilItsLastPass) {
  for (int window = 0; window < 2; ++window) {
    for (int batch = 1; batch <= 3; ++batch) {
      begin_batch();
      EXPECT_EQ(state.phase(), batch < 3 ? Phase::kEarlyBatch : Phase::kLastBatch);
      EXPECT_EQ(state.batches(), batch);
      EXPECT_TRUE(state.awaits_batch());
      backward();
      EXPECT_EQ(state.awaits_batch(), batch < 3);
      state.end_batch();
      EXPECT_EQ(state.phase(), batch < 3 ? Phase::kBetweenBatches : Phase::kBetweenWindows);
    }
  }
}

TEST_F(StepStates, AWindowMayBeClosedInABatchOrAfterIt) {
  begin_batch();
  EXPECT_THAT([&] { state.set_window_steps(2); }, fails_with("after 1 of a window's 3"));
  state.close_window();
  EXPECT_EQ(state.phase(), Phase::kLastBatch);
  state.end_batch();
  begin_batch();
  EXPECT_EQ(state.batches(), 1);
  state.end_batch();
  state.close_window();
  EXPECT_EQ(state.phase(), Phase::kBetweenWindows);
}

TEST_F(StepStates, GradientsAreKeptBackFromAPassUnderNoSyncUntilTheirUse) {
  state.enter_no_sync();
  state.leave_no_sync();
  EXPECT_FALSE(state.has_unused_gradients());
  state.enter_no_sync();
  backward();
  state.leave_no_sync();
  EXPECT_TRUE(state.has_unused_gradients());
  state.note_use();
  EXPECT_FALSE(state.has_unused_gradients());
  EXPECT_FALSE(state.has_unspent_pass());
}

}  // namespace
}  // namespace muster::test

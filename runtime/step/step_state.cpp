#include "runtime/step/step_state.h"

#include "base/fail.h"

namespace muster::detail {

StepState::StepState(int window_steps, PassCounter passes) : passes_(std::move(passes)) {
  set_window_steps(window_steps);
}

void StepState::set_window_steps(int steps) {
  if (steps < 1) fail("gradient_accumulation_steps is {}; it must be 1 or more", steps);
  if (window_is_open()) {
    fail(
        "cannot change gradient_accumulation_steps after {} of a window's {} batches; wait for "
        "sync_gradients(), or call end_accumulation()",
        batches_, window_steps_);
  }
  window_steps_ = steps;
}

void StepState::start_window(bool has_unused_gradients) {
  passes_at_window_start_ = passes();
  has_pass_before_window_ = has_unused_gradients;
}

void StepState::begin_batch(bool is_last) {
  batches_ = window_is_open() ? batches_ + 1 : 1;
  phase_ = is_last ? Phase::kLastBatch : Phase::kEarlyBatch;
  passes_at_batch_start_ = passes();
}

void StepState::end_batch() {
  phase_ = window_is_open() ? Phase::kBetweenBatches : Phase::kBetweenWindows;
}

void StepState::close_window() {
  phase_ = is_in_batch() ? Phase::kLastBatch : Phase::kBetweenWindows;
}

void StepState::note_use() {
  if (passes() == passes_at_window_start_) has_pass_before_window_ = false;
  has_kept_back_ = false;
  passes_at_use_ = passes();
}

void StepState::leave_no_sync() {
  --no_sync_depth_;
  has_kept_back_ |= has_unspent_pass();
}

}  // namespace muster::detail

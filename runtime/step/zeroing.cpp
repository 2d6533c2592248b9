#include "runtime/step/zeroing.h"

#include "base/fail.h"

namespace muster::detail {

void Zeroing::start_afresh() {
  collecting_.reset();
  if (gradients_ == Gradients::kToBeCleared) clear();
}

void Zeroing::open_window(const StepState& now, std::uint64_t gradients) {
  // The call that is meant for these may come after another optimizer's pass, too late to tell.
  if (gradients_ == Gradients::kSpent && clear_) clear();
  collecting_ = {.passes_at_start = now.passes_at_window_start(), .gradients_for_steps = gradients};
}

void Zeroing::ask(std::function<void()> clear_now, const StepState& now, std::uint64_t gradients) {
  clear_ = std::move(clear_now);
  if (!now.window_is_open() && !now.is_in_batch()) collecting_.reset();
  if (!collecting_ || collecting_->passes_at_start == now.passes()) {
    clear();
    return;
  }
  gradients_ = Gradients::kToBeCleared;
  collecting_->would_have_discarded |= collecting_->gradients_for_steps != gradients;
  if (!now.window_is_open() && now.batch_has_pass()) {
    collecting_->passes_at_last_call = now.passes();
  }
}

void Zeroing::before_step(const StepState& now, std::uint64_t gradients) {
  if (collecting_ && collecting_->passes_at_last_call == now.passes()) {
    clear();  // No pass has followed the call, so it was meant for this step.
  } else if (collecting_ && collecting_->would_have_discarded &&
             (now.window_is_open() || collecting_->has_idle_step)) {
    fail(
        "zero_grad() inside an accumulation window was meant to throw away gradients that no step "
        "had used, but they are already added to the window's. If they came from another "
        "optimizer's loss, detach or freeze this one's parameters for that loss; to leave a batch "
        "out, give accumulate() the weight 0");
  }
  if (!now.window_is_open()) {
    collecting_.reset();
    gradients_ = Gradients::kSpent;
  } else if (collecting_) {
    collecting_->has_idle_step = true;
    collecting_->gradients_for_steps = gradients;
  }
}

void Zeroing::clear() {
  gradients_ = Gradients::kInUse;
  clear_();
}

}  // namespace muster::detail

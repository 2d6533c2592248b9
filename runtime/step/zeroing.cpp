#include "runtime/step/zeroing.h"

#include "base/fail.h"

namespace muster::detail {

void Zeroing::start_afresh() {
  collecting_.reset();
  if (is_held_back_) clear();
}

void Zeroing::open_window(const Moment& now) {
  // The call that is meant for these may come after another optimizer's pass, too late to tell.
  if (is_spent_ && clear_) clear();
  collecting_ = {.passes_at_start = now.passes, .gradients_for_steps = now.gradients};
}

void Zeroing::ask(std::function<void()> clear_now, const Moment& now) {
  clear_ = std::move(clear_now);
  if (!now.window_is_open && !now.is_in_batch) collecting_.reset();
  if (!collecting_ || collecting_->passes_at_start == now.passes) {
    clear();
    return;
  }
  is_held_back_ = true;
  collecting_->would_have_discarded |= collecting_->gradients_for_steps != now.gradients;
  if (!now.window_is_open && now.batch_has_pass) collecting_->passes_at_last_call = now.passes;
}

void Zeroing::before_step(const Moment& now) {
  if (collecting_ && collecting_->passes_at_last_call == now.passes) {
    clear();  // No pass has followed the call, so it was meant for this step.
  } else if (collecting_ && collecting_->would_have_discarded &&
             (now.window_is_open || collecting_->has_idle_step)) {
    fail(
        "zero_grad() inside an accumulation window was meant to throw away gradients that no step "
        "had used, but they are already added to the window's. If they came from another "
        "optimizer's loss, detach or freeze this one's parameters for that loss; to leave a batch "
        "out, give accumulate() the weight 0");
  }
  if (!now.window_is_open) {
    collecting_.reset();
    is_held_back_ = false;
    is_spent_ = true;
  } else if (collecting_) {
    collecting_->has_idle_step = true;
    collecting_->gradients_for_steps = now.gradients;
  }
}

void Zeroing::clear() {
  is_held_back_ = is_spent_ = false;
  clear_();
}

}  // namespace muster::detail

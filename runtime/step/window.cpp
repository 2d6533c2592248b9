#include "runtime/step/window.h"

#include <ATen/ops/scalar_tensor.h>

#include <cmath>

#include "base/fail.h"

namespace muster::detail {

Window::Window(core::ProcessGroup& process_group, int steps) : process_group_(process_group) {
  set_steps(steps);
}

void Window::set_steps(int steps) {
  if (steps < 1) fail("gradient_accumulation_steps is {}; it must be 1 or more", steps);
  if (is_open_) {
    fail(
        "cannot change gradient_accumulation_steps after {} of a window's {} batches; wait for "
        "sync_gradients(), or call end_accumulation()",
        batches_, steps_);
  }
  steps_ = steps;
}

Window::Factors Window::add_batch(std::optional<double> weight, bool is_last) {
  const double own = weight.value_or(1);
  if (!std::isfinite(own) || own < 0) {
    fail("accumulate() was given the weight {}; it must be a number of 0 or more", own);
  }
  if (is_open_ && is_weighted_ != weight.has_value()) {
    fail("give accumulate() a weight for all batches of a window, or for none");
  }
  if (!std::exchange(is_open_, true)) {
    batches_ = 0;
    own_weight_ = 0;
    is_weighted_ = weight.has_value();
  }
  ++batches_;
  own_weight_ += own;

  double correction = 1;
  if (is_last || batches_ == steps_) {
    correction = close();
  } else if (batches_ == 1) {
    divisor_ = steps_ * mean_weight();
  }
  return {.for_loss = own / divisor_, .for_earlier_gradients = batches_ > 1 ? correction : 1};
}

double Window::close() {
  is_open_ = false;
  const double expected = std::exchange(divisor_, mean_weight());
  return expected / divisor_;
}

double Window::mean_weight() const {
  if (!is_weighted_) return own_weight_;
  const at::Tensor mean = at::scalar_tensor(own_weight_, at::kDouble);
  process_group_.run(
      core::all_reduce("weighing a window's batches", mean, Reduction::kMean).between_hosts());
  return mean.item<double>() > 0 ? mean.item<double>() : 1;
}

}  // namespace muster::detail

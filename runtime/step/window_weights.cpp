#include "runtime/step/window_weights.h"

#include <ATen/ops/scalar_tensor.h>

#include <cmath>

#include "base/fail.h"

namespace muster::detail {

WindowWeights::Factors WindowWeights::add_batch(const StepState& state,
                                                std::optional<double> weight, bool is_last) {
  const double own = weight.value_or(1);
  if (!std::isfinite(own) || own < 0) {
    fail("accumulate() was given the weight {}; it must be a number of 0 or more", own);
  }
  const bool is_first = !state.window_is_open();
  if (!is_first && is_weighted_ != weight.has_value()) {
    fail("give accumulate() a weight for all batches of a window, or for none");
  }
  is_weighted_ = weight.has_value();
  own_weight_ = (is_first ? 0 : own_weight_) + own;

  double correction = 1;
  if (is_last) {
    correction = close();
  } else if (is_first) {
    divisor_ = state.window_steps() * mean_weight();
  }
  return {.for_loss = own / divisor_, .for_earlier_gradients = is_first ? 1 : correction};
}

double WindowWeights::close() {
  const double expected = std::exchange(divisor_, mean_weight());
  return expected / divisor_;
}

double WindowWeights::mean_weight() const {
  if (!is_weighted_) return own_weight_;
  const at::Tensor mean = at::scalar_tensor(own_weight_, at::kDouble);
  process_group_.run(
      core::all_reduce("weighing a window's batches", mean, Reduction::kMean).between_hosts());
  return mean.item<double>() > 0 ? mean.item<double>() : 1;
}

}  // namespace muster::detail

#include "runtime/precision/loss_scaler.h"

#include <cmath>
#include <limits>

#include "base/fail.h"

namespace muster::detail {
namespace {

/// The smallest normal fp16 number. What overflows at this scale is not the scale's fault.
constexpr double kLowestScale = 0x1p-14;

bool all_finite(core::ProcessGroup& process_group, const at::Tensor& norm) {
  // A sum is finite only if all of its terms are.
  const at::Tensor sum = norm.clone();
  core::Collective op = core::all_reduce("looking for an overflow", sum, Reduction::kSum);
  process_group.run(sum.is_cpu() ? std::move(op).between_hosts() : std::move(op));
  return std::isfinite(sum.item<double>());
}

}  // namespace

LossScaler::LossScaler(const LossScaleOptions& options)
    : options_(options), scale_(options.initial) {
  const bool is_valid = std::isfinite(options.initial) && options.initial > 0 &&
                        std::isfinite(options.growth) && options.growth >= 1 &&
                        options.growth_interval >= 1 && options.backoff > 0 && options.backoff < 1;
  if (is_valid) return;
  fail(
      "the loss scale has initial {}, growth {}, growth_interval {} and backoff {}; the first must "
      "be above 0, the next two at least 1, and the last between 0 and 1",
      options.initial, options.growth, options.growth_interval, options.backoff);
}

bool LossScaler::admit(core::ProcessGroup& process_group, const at::Tensor& norm,
                       std::uint64_t pass) {
  const bool is_first = std::exchange(counted_pass_, pass) != pass;
  if (is_first) has_backed_off_ = false;
  if (all_finite(process_group, norm)) {
    if (is_first && ++good_steps_ >= options_.growth_interval) {
      good_steps_ = 0;
      if (scale_ * options_.growth <= std::numeric_limits<float>::max()) scale_ *= options_.growth;
    }
    return true;
  }
  if (std::exchange(has_backed_off_, true)) return false;
  if (scale_ <= kLowestScale) {
    fail(
        "the gradients are not finite even at a loss scale of {}, so no step can be taken. The "
        "forward pass may overflow in fp16; try bf16, or a lower learning rate",
        scale_);
  }
  good_steps_ = 0;
  scale_ *= options_.backoff;
  return false;
}

}  // namespace muster::detail

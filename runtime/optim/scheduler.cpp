#include <muster/scheduler.h>

#include <cmath>
#include <numbers>

#include "base/fail.h"
#include "runtime/optim/own_call.h"
#include "runtime/optim/step.h"

namespace muster {
namespace {

double part_of_full_rate(const WarmupOptions& options, std::int64_t steps) {
  const auto ratio = [](std::int64_t part, std::int64_t all) {
    return part >= all ? 1.0 : static_cast<double>(part) / static_cast<double>(all);
  };
  if (steps < options.warmup_steps) return ratio(steps, options.warmup_steps);
  if (options.decay == Decay::kNone) return 1;
  const double done =
      ratio(steps - options.warmup_steps, options.total_steps - options.warmup_steps);
  const double left =
      options.decay == Decay::kLinear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return options.final_ratio + ((1 - options.final_ratio) * left);
}

}  // namespace

WarmupLR::WarmupLR(torch::optim::Optimizer& optimizer, const WarmupOptions& options)
    : LRScheduler(optimizer),
      scheduled_(optimizer),
      options_(options),
      full_rates_(get_current_lrs()) {
  if (options.warmup_steps < 0) {
    fail("warmup_steps is {}; it must be 0 or more", options.warmup_steps);
  }
  if (options.decay == Decay::kNone && options.final_ratio != 0) {
    fail("final_ratio has no effect without a decay; give one, or leave this out");
  }
  if (options.decay != Decay::kNone &&
      options.total_steps < std::max<std::int64_t>(options.warmup_steps, 1)) {
    fail("total_steps is {}, but a decay needs at least 1, and as many as the {} warmup_steps",
         options.total_steps, options.warmup_steps);
  }
  const bool is_ratio = options.final_ratio >= 0 && options.final_ratio <= 1;
  if (!is_ratio) fail("final_ratio is {}; it must be from 0 to 1", options.final_ratio);
  refresh_rates();
}

void WarmupLR::refresh_rates() {
  const std::vector<double> rates = rates_after(step_count_);
  for (std::size_t i = 0; i < rates.size(); ++i) {
    scheduled_.param_groups()[i].options().set_lr(rates[i]);
  }
}

// LibTorch counts a step only after it has asked for the rates.
std::vector<double> WarmupLR::get_lrs() { return rates_after(std::int64_t{step_count_} + 1); }

std::vector<double> WarmupLR::rates_after(std::int64_t steps) const {
  if (const std::size_t groups = get_current_lrs().size(); groups != full_rates_.size()) {
    fail("the optimizer has {} groups, but had {} when WarmupLR was made; add all groups first",
         groups, full_rates_.size());
  }
  std::vector<double> rates = full_rates_;
  for (double& rate : rates) rate *= part_of_full_rate(options_, steps);
  return rates;
}

// See Note [Interposing LibTorch].
void Scheduler::step() { record_->scheduler->step(); }

void PlateauScheduler::step(double metric) {
  const detail::OwnCall own_call;
  record_->plateau->step(detail::shared_metric(*record_->ranks, static_cast<float>(metric)));
}

}  // namespace muster

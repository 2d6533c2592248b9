#pragma once

#include <muster/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

namespace muster {
namespace detail {
struct SchedulerRecord;
}  // namespace detail

/// How the rate falls after the warm-up.
enum class Decay : std::uint8_t { kNone, kLinear, kCosine };

/// Fill it by field name. Steps are those of the optimizer, at any rank count.
struct WarmupOptions {
  /// The steps in which the rate rises from 0.
  std::int64_t warmup_steps = 0;
  /// What follows them.
  Decay decay = Decay::kNone;
  /// Where the decay ends, warm-up included.
  std::int64_t total_steps = 0;
  /// The part of the full rate that is left from then on.
  double final_ratio = 0;
};

/// Raises each group's rate from 0 to the one that it has at present, and then lets it decay. It is
/// an ordinary LibTorch scheduler.
class WarmupLR : public torch::optim::LRScheduler {
 public:
  /// Sets the rates of step 0. The optimizer must outlive it.
  WarmupLR(torch::optim::Optimizer& optimizer, const WarmupOptions& options);

  /// On all ranks alike. Sets the rates of the present step. After `load_state`, that makes changed
  /// options hold at once.
  void refresh_rates();

 private:
  std::vector<double> get_lrs() override;
  std::vector<double> rates_after(std::int64_t steps) const;

  torch::optim::Optimizer& scheduled_;
  WarmupOptions options_;
  std::vector<double> full_rates_;
};

/// A prepared scheduler.
class Scheduler {
 public:
  /// On all ranks alike. Advances the schedule, unless the call is for a batch after which the
  /// weights are not updated. So neither accumulation nor a skipped step makes it run ahead.
  void step();

 private:
  friend class Accelerator;
  Scheduler(std::shared_ptr<detail::SchedulerRecord> record, const Optimizer& optimizer)
      : record_(std::move(record)), optimizer_(optimizer) {}

  std::shared_ptr<detail::SchedulerRecord> record_;
  Optimizer optimizer_;
};

/// A prepared `ReduceLROnPlateauScheduler`.
class PlateauScheduler {
 public:
  /// Collective. The scheduler gets the mean of the ranks' metrics, so their rates stay equal.
  void step(double metric);

 private:
  friend class Accelerator;
  explicit PlateauScheduler(std::shared_ptr<detail::SchedulerRecord> record)
      : record_(std::move(record)) {}

  std::shared_ptr<detail::SchedulerRecord> record_;
};

}  // namespace muster

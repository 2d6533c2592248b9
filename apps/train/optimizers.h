#pragma once

#include <muster/muster.h>

#include <deque>

#include "apps/train/arguments.h"

namespace muster::train {

/// What --optimizer names, prepared: one optimizer or two, each under the run's schedule.
class Optimizers {
 public:
  Optimizers(Accelerator& accelerator, ModuleRef model, const Arguments& arguments,
             std::int64_t steps);

  /// Collective. Steps, clears the gradients and advances the schedule.
  void step();
  bool step_was_skipped() const;
  double rate() const;
  /// After a checkpoint has brought back the rate of the flags that it was saved under.
  void refresh_rates();
  /// Of this rank's shards.
  bool are_weights_finite() const;

 private:
  struct Member {
    Member(Accelerator& accelerator, std::unique_ptr<torch::optim::Optimizer> given,
           const WarmupOptions& options);

    std::unique_ptr<torch::optim::Optimizer> original;
    Optimizer prepared;
    WarmupLR schedule;
    Scheduler scheduler;
  };

  std::deque<Member> members_;
};

}  // namespace muster::train

#pragma once

#include <optional>

#include "core/comm/process_group.h"
#include "runtime/step/step_state.h"

namespace muster::detail {

/// The arithmetic of gradient accumulation. Each loss is divided by the total weight that its
/// window is expected to have. Once the true total is known, the gradients so far are corrected.
class WindowWeights {
 public:
  struct Factors {
    double for_loss = 1;
    double for_earlier_gradients = 1;
  };

  explicit WindowWeights(core::ProcessGroup& process_group) : process_group_(process_group) {}

  /// Collective. For the batch that is about to begin.
  Factors add_batch(const StepState& state, std::optional<double> weight, bool is_last);
  /// Collective. Returns the factor for the gradients so far.
  double close();

 private:
  /// The mean over the ranks. 1 in place of 0, because nothing counts then anyway.
  double mean_weight() const;

  core::ProcessGroup& process_group_;
  bool is_weighted_ = false;
  double own_weight_ = 0;
  double divisor_ = 1;
};

}  // namespace muster::detail

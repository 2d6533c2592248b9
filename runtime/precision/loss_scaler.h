#pragma once

#include <muster/accelerator_options.h>

#include "core/comm/process_group.h"

namespace muster::detail {

/// Finds the largest scale of the loss at which fp16 gradients do not overflow.
class LossScaler {
 public:
  explicit LossScaler(const LossScaleOptions& options);

  double scale() const { return scale_; }
  /// Since the scale last changed.
  int good_steps() const { return good_steps_; }
  void resume(double scale, int good_steps) {
    scale_ = scale;
    good_steps_ = good_steps;
  }
  /// Collective. Whether `norm`, a float64 scalar that stands for this rank's gradients, is finite
  /// on all ranks. The host waits for it. However many optimizers ask after one `pass`, the scale
  /// changes once.
  bool admit(core::ProcessGroup& process_group, const at::Tensor& norm, std::uint64_t pass);

 private:
  LossScaleOptions options_;
  double scale_;
  int good_steps_ = 0;
  std::optional<std::uint64_t> counted_pass_;
  bool has_backed_off_ = false;
};

}  // namespace muster::detail

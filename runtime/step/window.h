#pragma once

#include <optional>

#include "core/comm/process_group.h"

namespace muster::detail {

/// The arithmetic of gradient accumulation. Each loss is divided by the total weight that its
/// window is expected to have. Once the true total is known, the gradients so far are corrected.
class Window {
 public:
  struct Factors {
    double for_loss = 1;
    double for_earlier_gradients = 1;
  };

  Window(core::ProcessGroup& process_group, int steps);

  int steps() const { return steps_; }
  void set_steps(int steps);
  /// Whether it has batches, and waits for more.
  bool is_open() const { return is_open_; }
  /// The batches of the window that is open, or else of the last one.
  int batches() const { return batches_; }

  /// Collective. Adds a batch to the open window, or to a new one.
  Factors add_batch(std::optional<double> weight, bool is_last);
  /// Collective. Returns the factor for the gradients so far.
  double close();
  void abandon() { is_open_ = false; }

 private:
  /// The mean over the ranks. 1 in place of 0, because nothing counts then anyway.
  double mean_weight() const;

  core::ProcessGroup& process_group_;
  int steps_ = 1;
  bool is_open_ = false;
  int batches_ = 0;
  bool is_weighted_ = false;
  double own_weight_ = 0;
  double divisor_ = 1;
};

}  // namespace muster::detail

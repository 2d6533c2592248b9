#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/comm/process_group.h"

namespace muster::detail {

/// Sees to it that each replica of one accelerator's models has rows and noise of its own, and that
/// each row counts once.
class TrainingInput {
 public:
  explicit TrainingInput(core::ProcessGroup& process_group) : process_group_(process_group) {}

  /// Collective.
  void add_model(const std::vector<at::Tensor>& parameters);
  /// For parameters that come and go. They count as a model's while the result is held.
  std::shared_ptr<void> listing_of(const std::vector<at::Tensor>& parameters) const;
  /// Collective.
  void clear();

  /// For `accumulate`. Turns the weight that the program gave into that for the window.
  std::optional<double> start_batch(std::optional<double> weight);
  /// For each backward pass. Returns a factor for its loss, on top of the window's. With
  /// what the loss is the mean of, it is collective.
  double start_backward(bool is_in_accumulate, std::optional<double> weight) const;
  /// Collective.
  void note_step();

 private:
  core::ProcessGroup& process_group_;
  std::vector<std::shared_ptr<void>> listings_;
  std::uint64_t steps_ = 0;
  /// Whether the latest `accumulate` got a weight, which then tells how much each rank has.
  bool is_weighed_ = false;
};

}  // namespace muster::detail

#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <unordered_set>

#include "core/comm/process_group.h"
#include "runtime/step/zeroing.h"

namespace muster::detail {

/// What all calls of one optimizer share, through its handles or on itself.
struct OptimizerRecord {
  /// Unless it `is_prepared`, it may be gone at any time outside its own calls.
  torch::optim::Optimizer& optimizer;
  bool is_prepared = true;
  /// What its groups stood for at its last call, as `PreparedModels::trained_tensor` gives it.
  std::vector<at::Tensor> trained{};
  std::uint64_t steps = 0;
  /// Those that updated nothing too.
  std::uint64_t step_calls = 0;
  bool was_skipped = false;
  Zeroing zeroing{};
  /// After Local SGD its state differs between the replicas, so equal gradients give unequal steps.
  bool has_own_state = false;
  /// Whether it has a step of the program's own, which Muster sees only through a handle.
  bool is_custom = false;
  /// The trained tensors that a backward pass has stepped since its last `step()`, and its options
  /// at that time.
  std::unordered_set<const void*> stepped_early{};
  std::vector<std::string> early_options{};
};

/// What all calls of one scheduler share. It has one of the two kinds.
struct SchedulerRecord {
  torch::optim::LRScheduler* scheduler = nullptr;
  torch::optim::ReduceLROnPlateauScheduler* plateau = nullptr;
  /// For a prepared `plateau`: the ranks whose metrics it gets the mean of.
  core::ProcessGroup* ranks = nullptr;
  /// The steps of its optimizer that it has advanced for.
  std::uint64_t steps_seen = 0;
  // As they were at its last call.
  std::uint64_t step_calls_seen = 0;
  std::uint64_t passes_seen = 0;
  bool has_advanced = true;
};

}  // namespace muster::detail

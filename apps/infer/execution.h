#pragma once

#include <muster/accelerator.h>

#include "apps/infer/task.h"

namespace muster::infer {

struct Outcome {
  /// All rows, in the input's order.
  Result result;
  /// Of the slowest rank.
  double seconds = 0;
};

/// Collective. Shares the rows among the ranks, which each run theirs in batches on `device`.
Outcome execute(Accelerator& accelerator, const Task& task, c10::Device device,
                std::optional<std::int64_t> batch_size);

}  // namespace muster::infer

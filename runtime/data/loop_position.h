#pragma once

#include <muster/data_loader.h>

#include <cstddef>
#include <memory>
#include <optional>

#include "core/comm/process_group.h"

namespace muster::detail {

/// How the real examples of one step are spread, where the ranks do not have equally many.
struct Share {
  std::size_t own_examples = 0;
  std::size_t all_examples = 0;
  /// Those of a rank whose batch is full. 0 in a joined loop.
  std::size_t batch_size = 0;
};

/// Where a loop over a prepared loader stands.
struct LoopPosition {
  /// That of its job.
  const core::Transport* transport = nullptr;
  /// Whether the present batch is the epoch's last.
  bool is_last = false;
  /// Whether the loop is over `join_uneven_inputs`.
  bool is_joined = false;
  std::optional<Share> share;
  /// Whether the next backward pass is known to be about the present batch alone.
  bool is_in_step = false;
  /// If batches that would have been filled were left short, the examples that they would have had.
  std::optional<std::size_t> filled_size;
  /// `backward_passes()` when the batch was handed out, if gradients were on and a model prepared.
  std::optional<std::uint64_t> passes_before;
  BatchInfo batch;
  /// Only if the ranks share the data, and so must be in the same epoch.
  std::optional<std::uint64_t> shared_epoch;
};

// Each of these takes any group of the job whose loops are meant.

/// That of the loop which was started last, of those that are still running. Not collective.
std::optional<LoopPosition> present_loop(const core::ProcessGroup& ranks);
/// The one whose batches are trained on: the same, but a joined loop comes before others.
std::optional<LoopPosition> training_loop(const core::ProcessGroup& ranks);
/// That of the batch which a backward pass would be about. Empty if all ranks count alike. Throws,
/// on all ranks alike, if no weighing of the loss would make each example count once.
std::optional<Share> training_share(const core::ProcessGroup& ranks);

/// A loop runs for as long as the result is held.
std::shared_ptr<LoopPosition> start_loop();

/// Those of prepared models, in a job of several ranks.
std::uint64_t backward_passes();
void count_backward_pass();

}  // namespace muster::detail

#pragma once

#include <muster/data_loader.h>

#include <cstddef>
#include <memory>
#include <optional>

namespace muster::detail {

/// Where a loop over a prepared loader stands.
struct LoopPosition {
  /// How a step of a joined loop is shared. Examples that only fill a gap do not count.
  struct Share {
    std::size_t own_examples = 0;
    std::size_t all_examples = 0;
  };

  /// Whether the present batch is the epoch's last.
  bool is_last = false;
  /// Only in a loop over `join_uneven_inputs`.
  std::optional<Share> share;
  BatchInfo batch;
  /// Only if the ranks share the data, and so must be in the same epoch.
  std::optional<std::uint64_t> shared_epoch;
};

/// That of the loop which was started last, of those that are still running. Not collective.
std::optional<LoopPosition> present_loop();
/// The one whose batches are trained on: the same, but a joined loop comes before others.
std::optional<LoopPosition> training_loop();

/// A loop runs for as long as the result is held.
std::shared_ptr<LoopPosition> start_loop();

}  // namespace muster::detail

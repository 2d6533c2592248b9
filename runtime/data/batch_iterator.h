#pragma once

#include "runtime/data/loader.h"
#include "runtime/data/loop_position.h"

namespace muster::detail {

/// What one rank gets at one step of a loop.
struct LoadedBatch {
  /// Null at the end.
  Erased batch;
  BatchInfo info;
  // As in `LoopPosition`.
  std::optional<Share> share;
  std::optional<std::size_t> filled_size;
};

/// One rank's batches of one epoch, before they go to the device.
class BatchIterator {
 public:
  virtual ~BatchIterator() = default;
  /// A batch to train on is not filled with repeats, which would count in a mean loss. It must not
  /// be called again after the end, or after an exception.
  virtual LoadedBatch next(bool is_for_training) = 0;
};

/// Reads this rank's batches, or gets them from rank 0.
std::unique_ptr<BatchIterator> make_iterator(Loader& loader, const BatchPlan& plan,
                                             const LoaderState& start);

/// Goes on with fillers until the iterators of all ranks have ended.
std::unique_ptr<BatchIterator> join_iterator(Loader& loader, std::unique_ptr<BatchIterator> own);

}  // namespace muster::detail

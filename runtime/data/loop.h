#pragma once

#include "runtime/data/batch_iterator.h"
#include "runtime/data/loop_position.h"

namespace muster::detail {

/// One loop over a loader. It hands out batches on the device, and keeps the loader's place.
class Loop {
 public:
  Loop(std::shared_ptr<Loader> loader, const LoaderState& start, bool is_joined);

  /// Null at the end. An exception ends the loop too.
  Erased next();
  /// Ends it because another has started.
  void abandon();

  std::uint64_t epoch() const { return place_.epoch; }
  /// Null unless the loop is running.
  const BatchInfo* batch_info() const { return position_ ? &position_->batch : nullptr; }

 private:
  /// Notes that a batch is asked for. Returns whether it may be the next to be trained on.
  bool note_request();
  void record(const LoadedBatch& loaded, bool is_for_training);

  std::shared_ptr<Loader> loader_;
  LoaderState place_;
  bool is_joined_;
  bool is_abandoned_ = false;
  std::uint64_t requests_ = 0;
  /// `backward_passes()` at the loop's start, and at its last request.
  std::uint64_t passes_at_start_ = backward_passes();
  std::uint64_t passes_ = passes_at_start_;
  /// Whether the program fetches each batch before it trains on the one before.
  bool looks_ahead_ = false;
  std::shared_ptr<void> own_noise_;
  std::shared_ptr<LoopPosition> position_;
  std::unique_ptr<BatchIterator> iterator_;
};

}  // namespace muster::detail

#pragma once

#include "runtime/data/feed.h"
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
  void record(const Delivery& delivery);

  std::shared_ptr<Loader> loader_;
  LoaderState place_;
  bool is_abandoned_ = false;
  std::shared_ptr<LoopPosition> position_;
  std::unique_ptr<Feed> feed_;
};

}  // namespace muster::detail

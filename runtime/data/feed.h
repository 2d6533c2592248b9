#pragma once

#include "runtime/data/loader.h"

namespace muster::detail {

/// What one rank gets at one step of a loop.
struct Delivery {
  /// Null at the end.
  Erased batch;
  BatchInfo info;
  /// Only in a joined loop: the real examples of all ranks.
  std::optional<std::size_t> all_examples;
};

/// One rank's batches of one epoch, before they go to the device.
class Feed {
 public:
  virtual ~Feed() = default;
  /// It must not be called again after the end, or after an exception.
  virtual Delivery next() = 0;
};

/// Reads this rank's batches, or gets them from rank 0.
std::unique_ptr<Feed> make_feed(Loader& loader, const BatchPlan& plan, const LoaderState& start);

/// Goes on with fillers until the feeds of all ranks have ended.
std::unique_ptr<Feed> join_feed(Loader& loader, std::unique_ptr<Feed> own);

}  // namespace muster::detail

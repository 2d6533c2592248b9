#pragma once

#include <muster/data_loader.h>
#include <muster/detail/batch_source.h>

#include "runtime/data/batch_plan.h"

namespace muster::detail {

struct GlobalBatch {
  /// 0 at the end of the epoch.
  std::size_t size = 0;
  /// Gives a batch's examples. Any thread may call it, while the epoch goes on.
  std::function<Erased(const RankBatch&)> read;
};

/// One pass over a dataset, from a given place.
class Epoch {
 public:
  virtual ~Epoch() = default;
  virtual GlobalBatch next() = 0;
};

std::unique_ptr<Epoch> indexed_epoch(BatchSource& source, const BatchPlan& plan,
                                     const LoaderState& start, std::size_t examples, bool shuffle);

/// The stream is always asked for `request` examples, as some know no other size. `was_read` tells
/// whether an earlier epoch has had anything from it, and is kept up to date.
std::unique_ptr<Epoch> stream_epoch(BatchSource& source, const BatchPlan& plan,
                                    const LoaderState& start, std::size_t request, bool& was_read);

}  // namespace muster::detail

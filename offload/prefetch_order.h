#pragma once

#include <cstddef>
#include <vector>

#include "core/model/use_order.h"

namespace muster::offload {

/// Tells which weights will be used next: those that followed the last time, and else the next in
/// the model that has not been used yet.
class PrefetchOrder {
 public:
  explicit PrefetchOrder(std::size_t weights) : was_used_(weights) {}

  /// Returns whether it was also the one before.
  bool note_use(std::size_t weight);
  /// Whether the first pass began with it.
  bool is_first(std::size_t weight) const { return weight == first_; }
  /// In order, and each once.
  std::vector<std::size_t> next(std::size_t most) const;

 private:
  std::size_t first_unused(std::size_t from) const;

  std::vector<bool> was_used_;
  std::size_t first_ = core::UseOrder::kNone;
  core::UseOrder order_;
};

}  // namespace muster::offload

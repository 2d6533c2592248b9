#include "offload/prefetch_order.h"

#include <algorithm>

namespace muster::offload {

bool PrefetchOrder::note_use(std::size_t weight) {
  if (weight == last_.second) return true;
  if (first_ == kNothing) first_ = weight;
  was_used_[weight] = true;
  successors_[last_] = weight;
  last_ = {last_.second, weight};
  return false;
}

std::size_t PrefetchOrder::first_unused(std::size_t from) const {
  while (from < was_used_.size() && was_used_[from]) ++from;
  return from;
}

std::vector<std::size_t> PrefetchOrder::next(std::size_t most) const {
  std::vector<std::size_t> expected;
  Pair last = last_;
  for (std::size_t step = 0; step < most; ++step) {
    const auto known = successors_.find(last);
    const std::size_t weight =
        known != successors_.end() ? known->second : first_unused(last.second + 1);
    if (weight >= was_used_.size()) break;
    if (std::ranges::find(expected, weight) == expected.end()) expected.push_back(weight);
    last = {last.second, weight};
  }
  return expected;
}

}  // namespace muster::offload

#include "offload/prefetch_order.h"

#include <algorithm>

namespace muster::offload {

bool PrefetchOrder::note_use(std::size_t weight) {
  if (weight == order_.current()) return true;
  if (first_ == core::UseOrder::kNone) first_ = weight;
  was_used_[weight] = true;
  order_.advance_to(weight);
  return false;
}

std::size_t PrefetchOrder::first_unused(std::size_t from) const {
  while (from < was_used_.size() && was_used_[from]) ++from;
  return from;
}

std::vector<std::size_t> PrefetchOrder::next(std::size_t most) const {
  std::vector<std::size_t> expected;
  core::UseOrder::Pair last = order_.last_two();
  for (std::size_t step = 0; step < most; ++step) {
    const std::size_t known = order_.after(last);
    const std::size_t weight =
        known != core::UseOrder::kNone ? known : first_unused(last.second + 1);
    if (weight >= was_used_.size()) break;
    if (std::ranges::find(expected, weight) == expected.end()) expected.push_back(weight);
    last = {last.second, weight};
  }
  return expected;
}

}  // namespace muster::offload

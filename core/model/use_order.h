#pragma once

#include <cstddef>
#include <limits>
#include <map>
#include <utility>

namespace muster::core {

/// Remembers the order in which a model's units or weights are used, for prefetching. What comes
/// next is what followed the last two the last time. A pair tells forward from backward, and the
/// two uses of a tied embedding apart.
class UseOrder {
 public:
  static constexpr std::size_t kNone = std::numeric_limits<std::size_t>::max();
  /// Two uses in a row.
  using Pair = std::pair<std::size_t, std::size_t>;

  Pair last_two() const { return last_two_; }
  std::size_t current() const { return last_two_.second; }
  void advance_to(std::size_t next) {
    successors_[last_two_] = next;
    last_two_ = {current(), next};
  }
  /// `kNone` if that pair has not been seen.
  std::size_t after(const Pair& pair) const {
    const auto known = successors_.find(pair);
    return known != successors_.end() ? known->second : kNone;
  }
  /// Goes on from there, and learns nothing from that.
  void jump_to(std::size_t next) { last_two_ = {kNone, next}; }

 private:
  Pair last_two_{kNone, kNone};
  std::map<Pair, std::size_t> successors_;
};

}  // namespace muster::core

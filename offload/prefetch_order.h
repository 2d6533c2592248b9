#pragma once

#include <cstddef>
#include <limits>
#include <map>
#include <utility>
#include <vector>

namespace muster::offload {

/// Tells which weights will be used next: those that followed the last two the last time, and else
/// the next in the model that has not been used yet. A pair tells forward from backward, and two
/// uses of one weight apart.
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
  using Pair = std::pair<std::size_t, std::size_t>;
  static constexpr std::size_t kNothing = std::numeric_limits<std::size_t>::max();

  std::size_t first_unused(std::size_t from) const;

  std::vector<bool> was_used_;
  std::size_t first_ = kNothing;
  Pair last_{kNothing, kNothing};
  std::map<Pair, std::size_t> successors_;
};

}  // namespace muster::offload

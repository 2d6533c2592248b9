#include "runtime/data/batch_plan.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace muster::detail {

std::size_t BatchPlan::next_size(std::size_t left) const {
  if (left >= global_batch()) return global_batch();
  return tail == Tail::kDrop ? 0 : left;
}

RankBatch BatchPlan::rank_batch(std::size_t global_size, std::size_t rank) const {
  if (global_size == 0) return {};
  if (fixed_total > 0) {
    const std::size_t share = global_size / ranks;
    const std::size_t rest = global_size % ranks;
    const std::size_t real = share + (rank < rest ? 1 : 0);
    return {.first = (rank * share) + std::min(rank, rest),
            .count = std::max<std::size_t>(real, 1),
            .real = real};
  }
  const std::size_t each = tail == Tail::kLevel ? (global_size + ranks - 1) / ranks : batch_size;
  const std::size_t first = rank * each;
  const std::size_t real = std::min(each, global_size - std::min(first, global_size));
  return {.first = first, .count = tail == Tail::kLeave || ranks == 1 ? real : each, .real = real};
}

bool BatchPlan::repeats(std::size_t global_size) const {
  const RankBatch last = rank_batch(global_size, ranks - 1);
  return last.real < last.count;
}

std::size_t BatchPlan::batch_count(std::size_t examples, std::size_t rank) const {
  const bool has_tail = rank_batch(next_size(examples % global_batch()), rank).count > 0;
  return (examples / global_batch()) + (has_tail ? 1 : 0);
}

// Not `std::shuffle`, whose result differs between standard libraries.
std::vector<std::size_t> shuffled_order(std::size_t examples, std::uint64_t seed,
                                        std::uint64_t epoch) {
  std::vector<std::size_t> order(examples);
  std::iota(order.begin(), order.end(), 0);
  std::seed_seq sequence{seed, seed >> 32, epoch, epoch >> 32};
  std::mt19937_64 random(sequence);
  for (std::size_t left = examples; left > 1; --left) {
    std::swap(order[left - 1], order[random() % left]);
  }
  return order;
}

}  // namespace muster::detail

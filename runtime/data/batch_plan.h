#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace muster::detail {

/// One rank's positions in a global batch. Those past the batch's end repeat the epoch's start.
struct RankBatch {
  std::size_t first = 0;
  std::size_t count = 0;
  std::size_t real = 0;

  /// Without the repeats, unless they are all that it has.
  RankBatch shortened() const { return {first, real > 0 ? real : count, real}; }
};

/// How an epoch is cut into global batches, and those among the ranks.
struct BatchPlan {
  /// What is done with a last global batch that is not full.
  enum class Tail : std::uint8_t {
    kDrop,
    /// Every rank gets a full batch.
    kFill,
    /// Every rank gets equally many, and as few as can be.
    kLevel,
    kLeave,
  };

  /// Per rank.
  std::size_t batch_size = 1;
  std::size_t ranks = 1;
  Tail tail = Tail::kFill;
  /// If not 0, the size of a global batch. Each, the last too, is then shared as evenly as can be,
  /// and `batch_size` is the largest share.
  std::size_t fixed_total = 0;

  std::size_t global_batch() const { return fixed_total > 0 ? fixed_total : batch_size * ranks; }
  /// The size of the next global batch, when that many examples are left. 0 ends the epoch.
  std::size_t next_size(std::size_t left) const;
  RankBatch rank_batch(std::size_t global_size, std::size_t rank) const;
  /// Whether any rank's batch repeats examples.
  bool repeats(std::size_t global_size) const;
  std::size_t batch_count(std::size_t examples, std::size_t rank) const;
};

std::vector<std::size_t> shuffled_order(std::size_t examples, std::uint64_t seed,
                                        std::uint64_t epoch);

}  // namespace muster::detail

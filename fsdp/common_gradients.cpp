#include "fsdp/common_gradients.h"

#include "core/kernels/loops.h"

namespace muster::fsdp {
namespace {

/// Of another rank's shard, so many elements are mapped at a time.
constexpr std::int64_t kMappedElements = std::int64_t{1} << 20;

struct InPlaceReduction {
  std::shared_ptr<CommonMemory> sums;
  std::vector<Contribution> contributions;
  int ranks;

  void store(core::Range range, bool adds) const {
    for (const auto& [place, gradient] : contributions) {
      const core::Range run = place.overlap(range);
      if (run.count == 0) continue;
      const auto count = static_cast<std::size_t>(run.count);
      const std::span target(reinterpret_cast<float*>(sums->data()) + run.first, count);
      if (gradient.values.defined()) {
        core::loops::accumulate(
            target, {gradient.values.const_data_ptr<float>() + (run.first - place.first), count},
            static_cast<float>(gradient.factor / ranks), adds);
      } else if (!adds) {
        std::ranges::fill(target, 0.0F);
      }
    }
  }

  void add_to_other(core::Range shard) const {
    for (std::int64_t first = shard.first; first < shard.end(); first += kMappedElements) {
      const core::Range run = shard.overlap({first, kMappedElements});
      store(run, /*adds=*/true);
      sums->unmap(run.first * sizeof(float), run.count * sizeof(float));
    }
  }
};

}  // namespace

core::Work reduce_into_shards(core::ProcessGroup& process_group, const std::string& tag,
                              std::shared_ptr<CommonMemory> sums, std::int64_t per_rank,
                              std::vector<Contribution> contributions, bool accumulates) {
  const int ranks = process_group.size();
  const auto reduction =
      std::make_shared<const InPlaceReduction>(std::move(sums), std::move(contributions), ranks);
  const std::shared_ptr<void> series = process_group.announce_series();
  core::Work last;
  for (int turn = 0; turn < ranks; ++turn) {
    const core::Range shard{(process_group.rank() + turn) % ranks * per_rank, per_rank};
    last = process_group.start(
        core::barrier(turn == 0 ? tag : "adding to the next rank's shard").after([=] {
          turn == 0 ? reduction->store(shard, accumulates) : reduction->add_to_other(shard);
        }));
  }
  return last;
}

}  // namespace muster::fsdp

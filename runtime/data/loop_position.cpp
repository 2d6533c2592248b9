#include "runtime/data/loop_position.h"

#include <algorithm>
#include <atomic>
#include <ranges>
#include <vector>

#include "base/fail.h"

namespace muster::detail {
namespace {

/// In the order of their start. For each thread, since a dataset may have a loop of its own.
std::vector<std::weak_ptr<LoopPosition>>& running_loops() {
  thread_local std::vector<std::weak_ptr<LoopPosition>> loops;
  std::erase_if(loops, [](const auto& loop) { return loop.expired(); });
  return loops;
}

std::vector<LoopPosition> loops_of(const core::ProcessGroup& ranks) {
  std::vector<LoopPosition> loops;
  for (const auto& running : running_loops()) {
    const auto loop = running.lock();
    if (loop && loop->transport == &ranks.transport()) loops.push_back(*loop);
  }
  return loops;
}

std::atomic<std::uint64_t> passes_so_far = 0;

/// The loops that gave a batch to train on since the same backward pass as the latest that did.
std::vector<LoopPosition> loops_trained_on(const core::ProcessGroup& ranks) {
  std::vector<LoopPosition> loops;
  for (const LoopPosition& loop : loops_of(ranks)) {
    if (!loop.passes_before) continue;
    if (!loops.empty() && loop.passes_before > loops.front().passes_before) loops.clear();
    if (loops.empty() || loop.passes_before == loops.front().passes_before) loops.push_back(loop);
  }
  return loops;
}

}  // namespace

std::optional<LoopPosition> present_loop(const core::ProcessGroup& ranks) {
  const std::vector<LoopPosition> loops = loops_of(ranks);
  return loops.empty() ? std::nullopt : std::optional(loops.back());
}

std::optional<LoopPosition> training_loop(const core::ProcessGroup& ranks) {
  const std::vector<LoopPosition> loops = loops_of(ranks);
  for (const LoopPosition& loop : std::views::reverse(loops)) {
    if (loop.is_joined) return loop;
  }
  return present_loop(ranks);
}

std::optional<Share> training_share(const core::ProcessGroup& ranks) {
  if (const auto loop = training_loop(ranks); loop && loop->is_joined) return loop->share;
  const std::vector<LoopPosition> loops = loops_trained_on(ranks);
  const auto uneven = std::ranges::find_if(loops, [](const auto& loop) { return !!loop.share; });
  if (uneven == loops.end()) return std::nullopt;
  const Share share = uneven->share.value();
  for (const LoopPosition& loop : loops) {
    if (!loop.share || loop.share->all_examples != share.all_examples ||
        loop.share->batch_size != share.batch_size) {
      fail(
          "a loader's last {} examples, or its global batch, are shared unevenly among the ranks, "
          "and cannot be weighed "
          "apart from another loader's batch in the same step; set drop_last and a batch that the "
          "ranks divide, or fetch batches "
          "that are not trained on under torch::NoGradGuard",
          share.all_examples);
    }
    if (!loop.is_in_step) {
      fail(
          "a loader's last {} examples, or its global batch, are shared unevenly among the ranks, "
          "and cannot be weighed "
          "apart from the batch before them; call backward() for each batch before the loop "
          "fetches the next, skipping neither the first nor the one before an uneven one, or set "
          "drop_last and a batch that the ranks divide",
          share.all_examples);
    }
  }
  return share;
}

std::shared_ptr<LoopPosition> start_loop() {
  auto loop = std::make_shared<LoopPosition>();
  running_loops().push_back(loop);
  return loop;
}

std::uint64_t backward_passes() { return passes_so_far; }
void count_backward_pass() { ++passes_so_far; }

}  // namespace muster::detail

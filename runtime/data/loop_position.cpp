#include "runtime/data/loop_position.h"

#include <ranges>
#include <vector>

namespace muster::detail {
namespace {

/// In the order of their start. For each thread, since a dataset may have a loop of its own.
std::vector<std::weak_ptr<LoopPosition>>& running_loops() {
  thread_local std::vector<std::weak_ptr<LoopPosition>> loops;
  std::erase_if(loops, [](const auto& loop) { return loop.expired(); });
  return loops;
}

}  // namespace

std::optional<LoopPosition> present_loop() {
  const auto& loops = running_loops();
  const auto latest = loops.empty() ? nullptr : loops.back().lock();
  return latest ? std::optional(*latest) : std::nullopt;
}

std::optional<LoopPosition> training_loop() {
  for (const auto& running : std::views::reverse(running_loops())) {
    if (const auto loop = running.lock(); loop && loop->share) return *loop;
  }
  return present_loop();
}

std::shared_ptr<LoopPosition> start_loop() {
  auto loop = std::make_shared<LoopPosition>();
  running_loops().push_back(loop);
  return loop;
}

}  // namespace muster::detail

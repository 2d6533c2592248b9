#include "runtime/replicas/stragglers.h"

#include <algorithm>

#include "base/network.h"
#include "core/comm/agreement.h"
#include "core/text.h"
#include "runtime/data/loop_position.h"

namespace muster::detail {

std::chrono::steady_clock::time_point Stragglers::busy_now() {
  return std::chrono::steady_clock::now() - core::time_spent_waiting();
}

void Stragglers::note_step() {
  constexpr std::uint64_t kWindowSteps = 5;
  constexpr int kSlowWindows = 3;
  constexpr double kSlowRatio = 1.5;
  constexpr double kNegligibleMilliseconds = 10;
  // The host of a GPU runs ahead, so its clock says nothing of the device's work.
  if (job_.stage_size() == 1 || !job_.world->device().is_cpu()) return;
  // The first step is slow anywhere.
  if (steps_++ == 0) {
    start_ = busy_now();
    return;
  }
  const auto loop = training_loop(*job_.world);
  examples_ += loop ? loop->batch.examples : 1;
  if (steps_ % kWindowSteps != 1) return;

  const auto busy =
      std::chrono::ceil<std::chrono::microseconds>(busy_now() - start_) / kWindowSteps;
  core::ProcessGroup& peers = job_.stage();
  auto all = core::gather_numbers(peers, "comparing the ranks' speed",
                                  {static_cast<std::size_t>(busy.count()), examples_});
  std::vector<std::size_t>& others = all[0];
  others.erase(others.begin() + peers.rank());
  std::ranges::sort(others);
  const std::size_t median = others[others.size() / 2];
  const double usual = static_cast<double>(median) / 1e3;
  const double own = static_cast<double>(busy.count()) / 1e3;
  // A larger share of the batch takes longer.
  const double load = static_cast<double>(examples_) /
                      static_cast<double>(std::max<std::size_t>(std::ranges::min(all[1]), 1));
  const bool is_slow = own > kSlowRatio * usual * load && own > usual + kNegligibleMilliseconds;
  slow_windows_ = is_slow ? slow_windows_ + 1 : 0;
  start_ = busy_now();
  examples_ = 0;
  if (slow_windows_ < kSlowWindows || std::exchange(has_spoken_, true)) return;
  core::warn(fmt::format(
      "rank {} on {} is steadily slower than the others, which wait for it: it works {:.0f} ms for "
      "a step, and they {:.0f} ms. Check that machine's load, and what only this rank does",
      job_.membership.rank, host_name(), own, usual));
}

}  // namespace muster::detail

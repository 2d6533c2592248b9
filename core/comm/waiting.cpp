#include "core/comm/waiting.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "base/fail.h"

namespace muster::core {

bool Deadline::has_run_out() {
  const auto now = std::chrono::steady_clock::now();
  waited_ += std::min<Seconds>(now - std::exchange(checked_, now), Seconds(0.5));
  return waited_ > timeout_;
}

void Deadline::nap(Seconds longest) const {
  if (waited_ < std::chrono::microseconds(100)) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min(waited_ / 16, longest));
  }
}

void let_the_culprit_fail_first() { std::this_thread::sleep_for(std::chrono::milliseconds(300)); }

void fail_peer_ended(int peer, int rank, const std::string& call) {
  let_the_culprit_fail_first();
  fail("rank {} ended while rank {} was waiting for it, in: {}. All ranks must make this call",
       peer, rank, call);
}

void fail_timed_out(const std::vector<int>& absent, int rank, Seconds timeout,
                    const std::string& call) {
  if (absent.empty()) {
    fail(
        "rank {} waited {} s for a call that all ranks have made: {}. A rank, its device or the "
        "network is stuck; if it is only slow, raise --timeout",
        rank, timeout.count(), call);
  }
  fail(
      "rank {} waited {} s for rank {}, in: {}. All ranks must make this call; if one is only "
      "slow, raise --timeout",
      rank, timeout.count(), fmt::join(absent, ", "), call);
}

void fail_out_of_step(const std::map<int, std::string>& calls) {
  // A line for each different call, so that it stays short in a large job.
  std::map<std::string, std::vector<int>> ranks_in;
  for (const auto& [rank, call] : calls) ranks_in[call].push_back(rank);
  std::string table;
  for (const auto& [rank, call] : calls) {
    if (rank == ranks_in[call].front()) {
      table += fmt::format("  rank {}: {}\n", fmt::join(ranks_in[call], ", "), call);
    }
  }
  fail(
      "the ranks are out of step:\n{}All ranks must make the same collective calls, in the same "
      "order and with the same shapes. Under FSDP that includes using the same units, unless the "
      "model's ParallelPlan has may_skip_units.",
      table);
}

}  // namespace muster::core

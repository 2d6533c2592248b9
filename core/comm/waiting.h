#pragma once

#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "base/seconds.h"

// Waiting for other ranks, and how that can go wrong, alike for all back ends.
namespace muster::core {

/// Counts waiting time against a time-out. Check it several times a second: a longer gap means that
/// this process was suspended, which is not the fault of those it waits for.
class Deadline {
 public:
  explicit Deadline(Seconds timeout) : timeout_(timeout) {}

  bool has_run_out();
  Seconds waited() const { return waited_; }
  /// For polling. Short waits stay short, and long ones leave the core to others.
  void nap(Seconds longest) const;

 private:
  Seconds timeout_;
  Seconds waited_{0};
  std::chrono::steady_clock::time_point checked_ = std::chrono::steady_clock::now();
};

/// Ranks that are out of step wait this long for the others' calls, so as to show them all. One
/// that has made a call of another group may never come.
inline constexpr Seconds kWaitForAllCalls{2};

/// Call it before failing because another rank has. That leaves no doubt for the launcher about
/// which failure came first.
void let_the_culprit_fail_first();

// `call` is a collective's description.

[[noreturn]] void fail_peer_ended(int peer, int rank, const std::string& call);
[[noreturn]] void fail_timed_out(const std::vector<int>& absent, int rank, Seconds timeout,
                                 const std::string& call);
/// Takes the call of each rank for which it is known.
[[noreturn]] void fail_out_of_step(const std::map<int, std::string>& calls);

}  // namespace muster::core

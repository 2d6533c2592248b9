#pragma once

#include <algorithm>

#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"

namespace muster::test {

inline Command shell(const std::string& script) { return {"sh", "-c", script}; }

/// Each rank prints its own process id and that of a child, which has a process group of its own.
/// Both outlive any test.
inline constexpr const char* kWithChild = "timeout 500 sleep 500 & echo $!; echo $$; wait";

inline std::vector<pid_t> wait_for_pids(const Subprocess& job, std::size_t count) {
  EXPECT_TRUE(eventually([&] { return occurrences(job.out(), "\n") == count; }));
  std::vector<pid_t> pids;
  for (const std::string& line : lines_of(job.out())) pids.push_back(std::stoi(line));
  return pids;
}

inline bool all_end(const std::vector<pid_t>& pids) {
  return eventually([&] { return std::ranges::none_of(pids, is_running); });
}

}  // namespace muster::test

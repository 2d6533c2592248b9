#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <sstream>
#include <thread>

#include "tests/support/subprocess.h"

namespace muster::test {

/// The highest mean over the ranks of their proportional share of all memory but mapped files. So a
/// page that ranks share counts once, as it does against the machine's memory.
inline double peak_bytes_per_rank(const Command& command, int ranks) {
  Subprocess job(command);
  double peak = 0;
  for (; is_running(job.pid()); std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    double kib = 0;
    std::istringstream children(read_file(fmt::format("/proc/{0}/task/{0}/children", job.pid())));
    for (std::string child; children >> child;) {
      for (const std::string& line : lines_of(read_file("/proc/" + child + "/smaps_rollup"))) {
        if (line.starts_with("Pss_Anon:") || line.starts_with("Pss_Shmem:")) {
          kib += std::stod(line.substr(line.find(':') + 1));
        }
      }
    }
    peak = std::max(peak, kib * 1024 / ranks);
  }
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return peak;
}

}  // namespace muster::test

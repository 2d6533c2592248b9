#pragma once

#include <string>
#include <vector>

#include "launcher/platform/process.h"

namespace muster::launcher {

struct Failure {
  int rank = 0;
  /// 0 if the rank could not be started or its output was lost, and `message` says why.
  pid_t pid = 0;
  /// Empty in a job on one machine.
  std::string host;
  Ending ending;
  /// What the rank sent through the error channel, if anything.
  std::string message;
  std::vector<std::string> last_lines;
  /// Ranks that had failed by themselves before the launcher could stop them.
  std::vector<int> also_failed;
  std::vector<int> stopped;
};

/// As in "rank 1" and "ranks 0, 2".
std::string numbered(std::string_view noun, const std::vector<int>& numbers);
std::string failure_report(const Failure& failure);
std::string interruption_report(int signal);

}  // namespace muster::launcher

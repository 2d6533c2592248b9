#pragma once

#include <string>
#include <vector>

#include "launcher/process.h"

namespace muster::launcher {

struct Failure {
  int rank = 0;
  pid_t pid = 0;
  Ending ending;
  /// What the rank sent through the error channel, if anything.
  std::string message;
  std::vector<std::string> last_lines;
  /// Ranks that had failed by themselves before the launcher could stop them.
  std::vector<int> also_failed;
  std::vector<int> stopped;
};

std::string signal_name(int signal);
std::string failure_report(const Failure& failure);

}  // namespace muster::launcher

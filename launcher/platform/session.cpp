#include "launcher/platform/session.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <string>
#include <utility>

namespace muster::launcher {
namespace {

std::set<pid_t> members_of(pid_t coordinator) {
  std::set<pid_t> members = {coordinator};
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry("/proc", ignored), end; entry != end;
       entry.increment(ignored)) {
    const auto pid = static_cast<pid_t>(std::strtol(entry->path().filename().c_str(), nullptr, 10));
    if (pid > 0 && ::getsid(pid) == coordinator) members.insert(pid);
  }
  return members;
}

}  // namespace

void signal_session(pid_t coordinator, int signal) {
  const std::set<pid_t> members = members_of(coordinator);
  // The group at one stroke, so that a shell cannot act on the end of its child first.
  ::kill(-coordinator, signal);
  for (const pid_t member : members) {
    if (::getpgid(member) != coordinator) ::kill(member, signal);
  }
}

void end_session(pid_t coordinator) {
  std::set<pid_t> killed;
  // Again while there are new ones, which a member may have started meanwhile.
  for (bool found_more = true; std::exchange(found_more, false);) {
    for (const pid_t member : members_of(coordinator)) {
      if (!killed.insert(member).second) continue;
      found_more = true;
      if (::getsid(member) == coordinator) ::kill(member, SIGKILL);
      // The OpenMP of LLVM and Intel removes this file only if its process ends normally.
      ::unlink(("/dev/shm/__KMP_REGISTERED_LIB_" + std::to_string(member) + "_" +
                std::to_string(::getuid()))
                   .c_str());
    }
  }
}

}  // namespace muster::launcher

#include "runtime/state/preemption.h"

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

namespace muster::state {
namespace {

constexpr std::array kWarnings = {SIGTERM, SIGUSR1};
std::atomic<bool> is_preempted = false;
/// The program's own handlers still run.
std::array<struct sigaction, kWarnings.size()> earlier_actions{};

void note_warning(int signal, siginfo_t* info, void* context) {
  is_preempted = true;
  const struct sigaction& earlier = earlier_actions[signal == kWarnings[0] ? 0 : 1];
  if ((earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(signal, info, context);
  } else if (earlier.sa_handler != SIG_DFL && earlier.sa_handler != SIG_IGN) {
    earlier.sa_handler(signal);
  }
}

}  // namespace

void catch_preemption() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action{};
    action.sa_sigaction = &note_warning;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    for (std::size_t i = 0; i < kWarnings.size(); ++i) {
      ::sigaction(kWarnings.at(i), &action, &earlier_actions.at(i));
    }
  });
}

bool take_preemption() { return is_preempted.exchange(false); }

}  // namespace muster::state

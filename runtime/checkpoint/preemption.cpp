#include "runtime/checkpoint/preemption.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>

#include "runtime/ranks/takeover.h"

namespace muster::state {
namespace {

constexpr std::array kWarnings = {SIGTERM, SIGUSR1, SIGINT};
std::atomic<std::uint64_t> warnings_so_far = 0;
/// The program's own handlers still run.
std::array<struct sigaction, kWarnings.size()> earlier_actions{};

bool is_second_interrupt(const siginfo_t& info) {
  using Clock = std::chrono::steady_clock;
  static std::atomic<Clock::rep> first = 0;
  const Clock::rep now = Clock::now().time_since_epoch().count();
  Clock::rep earlier = 0;
  if (first.compare_exchange_strong(earlier, now)) return false;
  // Tools such as `timeout` send one interrupt twice, to the process and to its group.
  return info.si_code != SI_USER || Clock::duration(now - earlier) > std::chrono::milliseconds(100);
}

void note_warning(int signal, siginfo_t* info, void* context) {
  ++warnings_so_far;
  const struct sigaction& earlier = earlier_actions[static_cast<std::size_t>(
      std::ranges::find(kWarnings, signal) - kWarnings.begin())];
  if ((earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(signal, info, context);
  } else if (earlier.sa_handler != SIG_DFL && earlier.sa_handler != SIG_IGN) {
    earlier.sa_handler(signal);
  } else if (signal == SIGINT && is_second_interrupt(*info)) {
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }
}

}  // namespace

std::shared_ptr<void> catch_preemption() {
  static detail::Takeover handlers;
  const auto take = [] {
    struct sigaction action{};
    action.sa_sigaction = &note_warning;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    for (std::size_t i = 0; i < kWarnings.size(); ++i) {
      ::sigaction(kWarnings.at(i), &action, &earlier_actions.at(i));
    }
  };
  return handlers.hold(take, [] {
    for (std::size_t i = 0; i < kWarnings.size(); ++i) {
      // The program may have set one of its own since.
      struct sigaction present{};
      ::sigaction(kWarnings.at(i), nullptr, &present);
      if (present.sa_sigaction == &note_warning) {
        ::sigaction(kWarnings.at(i), &earlier_actions.at(i), nullptr);
      }
    }
  });
}

std::uint64_t preemptions() { return warnings_so_far; }

}  // namespace muster::state

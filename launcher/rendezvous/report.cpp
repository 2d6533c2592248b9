#include "launcher/rendezvous/report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <csignal>
#include <map>

#include "base/text.h"

namespace muster::launcher {
namespace {

std::string signal_name(int signal) {
  // Not `sigabbrev_np`: the C library of many clusters is too old for it.
  static const std::map<int, const char*> names = {
      {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},
      {SIGTRAP, "SIGTRAP"}, {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},
      {SIGKILL, "SIGKILL"}, {SIGUSR1, "SIGUSR1"}, {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"},
      {SIGPIPE, "SIGPIPE"}, {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"}, {SIGXCPU, "SIGXCPU"},
      {SIGXFSZ, "SIGXFSZ"}, {SIGSYS, "SIGSYS"}};
  const auto found = names.find(signal);
  return found != names.end() ? found->second : fmt::format("signal {}", signal);
}

}  // namespace

std::string numbered(std::string_view noun, const std::vector<int>& numbers) {
  return fmt::format("{}{} {}", noun, numbers.size() == 1 ? "" : "s", fmt::join(numbers, ", "));
}

std::string interruption_report(int signal) {
  return fmt::format("muster: the job was stopped by {}\n", signal_name(signal));
}

std::string failure_report(const Failure& failure) {
  const std::string place = failure.host.empty() ? "" : " on " + printable(failure.host);
  const std::string message = printable_message(failure.message);
  if (failure.pid == 0) return fmt::format("muster{}: {}\n", place, message);
  const Ending& ending = failure.ending;
  std::string report = fmt::format(
      "muster: first failure: rank {} (pid {}{}) {}\n", failure.rank, failure.pid, place,
      ending.signal != 0 ? "was killed by " + signal_name(ending.signal)
                         : fmt::format("exited with code {}", ending.code));
  // A wrapper script passes a child's SIGKILL on as this status.
  if (ending.status() == 128 + SIGKILL && message.empty()) {
    report +=
        "  The launcher sent no SIGKILL. The likely cause is that the host ran out of memory:\n"
        "  check dmesg. muster plan MODEL finds the ranks' settings and the batch that fit.\n";
  }
  if (!failure.last_lines.empty()) {
    report +=
        fmt::format("  Its last output:\n    | {}\n", fmt::join(failure.last_lines, "\n    | "));
  }
  if (!failure.also_failed.empty()) {
    report += fmt::format("  Also failed: {}\n", numbered("rank", failure.also_failed));
  }
  if (!failure.stopped.empty()) {
    report += fmt::format("  Stopped by the launcher: {}\n", numbered("rank", failure.stopped));
  }
  if (!message.empty()) report += fmt::format("error: {}\n", message);
  return report;
}

}  // namespace muster::launcher

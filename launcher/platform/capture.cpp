#include "launcher/platform/capture.h"

#include <poll.h>

#include "base/text.h"
#include "launcher/platform/events.h"
#include "launcher/platform/pipe.h"
#include "launcher/platform/process.h"

namespace muster::launcher {

std::string capture(const std::vector<std::string>& command, Seconds limit) {
  std::array<Pipe, 2> pipes = {make_pipe(), make_pipe()};
  Process process(
      {.command = command, .output_fd = pipes[0].writer.get(), .error_fd = pipes[1].writer.get()},
      nullptr);
  for (Pipe& pipe : pipes) pipe.writer.close();

  std::array<std::string, 2> printed;
  for (const auto deadline = from_now(limit);
       pipes[0].reader || pipes[1].reader || !process.ending();) {
    if (Clock::now() > deadline) fail("{} did not end within {} s", command.front(), limit.count());
    // Briefly, because the end of a process whose pipes are closed wakes nobody.
    constexpr int kMilliseconds = 2;
    std::array<pollfd, 2> waits = {
        {{pipes[0].reader.get(), POLLIN, 0}, {pipes[1].reader.get(), POLLIN, 0}}};
    ::poll(waits.data(), waits.size(), kMilliseconds);
    process.read_channel();
    for (std::size_t i = 0; i < pipes.size(); ++i) {
      if (waits[i].revents == 0) continue;
      std::array<char, 4096> buffer{};
      const ssize_t count = ::read(waits[i].fd, buffer.data(), buffer.size());
      if (count > 0) printed[i].append(buffer.data(), static_cast<std::size_t>(count));
      if (count == 0) pipes[i].reader.close();
    }
  }
  const int status = process.ending()->status();
  if (status == 0) return printed[0];
  process.read_channel();
  if (!process.error_message().empty()) throw Error(process.error_message());
  fail("{} ended with status {}: {}", command.front(), status,
       trimmed(printed[1].empty() ? printed[0] : printed[1]));
}

}  // namespace muster::launcher

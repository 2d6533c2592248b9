#include "base/error_channel.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>

#include "base/text.h"

namespace muster::error_channel {

std::string describe(int write_fd) {
  struct stat status{};
  if (::fstat(write_fd, &status) != 0) return {};
  return fmt::format("{}:{}:{}", write_fd, status.st_dev, status.st_ino);
}

int inherited_pipe(const char* variable) {
  const auto value = environment_variable(variable);
  if (!value) return -1;
  int fd = -1;
  std::from_chars(value->data(), value->data() + value->size(), fd);
  // A wrapper may have closed the pipe, and its number may now belong to one of the user's files.
  return describe(fd) == *value ? fd : -1;
}

bool send(std::string_view message) {
  const int fd = inherited_pipe(kVariable);
  return fd >= 0 && ::write(fd, message.data(), message.size()) == std::ssize(message);
}

}  // namespace muster::error_channel

#include "core/comm/memory_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <filesystem>

namespace muster::core {

Descriptor create_memory_file(const std::string& name, std::size_t bytes) {
  Descriptor file(::memfd_create(name.c_str(), MFD_CLOEXEC));
  if (!file || ::fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 ||
      ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    return {};
  }
  return file;
}

Descriptor open_memory_file(const std::string& path, const std::string& name) {
  // This opens nothing yet, so a path to a device or a pipe has no effect.
  const Descriptor found(::open(path.c_str(), O_PATH | O_CLOEXEC));
  if (!found) return {};
  const std::string own_path = fmt::format("/proc/self/fd/{}", found.get());
  std::error_code absent;
  struct stat status{};
  if (::fstat(found.get(), &status) != 0 || status.st_uid != ::geteuid() ||
      !std::filesystem::read_symlink(own_path, absent).string().starts_with("/memfd:" + name)) {
    errno = EINVAL;
    return {};
  }
  return Descriptor(::open(own_path.c_str(), O_RDWR | O_CLOEXEC));
}

}  // namespace muster::core

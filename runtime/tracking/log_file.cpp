#include "runtime/tracking/log_file.h"

#include <fcntl.h>

#include <chrono>

#include "base/fail.h"

namespace muster::detail {
namespace {

/// The system's own words do not say which part of a path is at fault, and are "no such file" for
/// a link to nothing and for a folder that takes no new entries.
std::string obstacle_to(const std::filesystem::path& path, const std::error_code& error) {
  namespace fs = std::filesystem;
  std::error_code unknown;
  fs::path last = path;
  while (last.has_relative_path() && !fs::exists(fs::symlink_status(last, unknown))) {
    last = last.parent_path();
  }
  if (last.empty()) last = ".";
  const fs::file_status status = fs::status(last, unknown);
  if (status.type() == fs::file_type::not_found) {
    return fmt::format("'{}' is a link to '{}', which does not exist", last.string(),
                       fs::read_symlink(last, unknown).string());
  }
  if (last == path || !fs::exists(status)) return error.message();
  if (!fs::is_directory(status)) return fmt::format("'{}' is not a folder", last.string());
  const bool has_cause = error != std::errc::no_such_file_or_directory;
  return fmt::format("nothing can be made in '{}'{}", last.string(),
                     has_cause ? fmt::format(" ({})", error.message()) : "");
}

}  // namespace

LogFile::LogFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  std::filesystem::create_directories(path_.parent_path(), error);
  if (error) fail_writing(obstacle_to(path_, error));
  file_ = Descriptor(::open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file_) fail_writing(obstacle_to(path_, {errno, std::generic_category()}));
}

void LogFile::append(std::string_view record) {
  if (!file_.write_all(std::as_bytes(std::span(record)))) fail_writing(errno_text());
}

bool LogFile::is_empty_or_ends_with(char byte) const {
  const off_t size = ::lseek(file_.get(), 0, SEEK_END);
  char last = 0;
  return size <= 0 || (::pread(file_.get(), &last, 1, size - 1) == 1 && last == byte);
}

void LogFile::fail_writing(const std::string& cause) const {
  fail("cannot write the log '{}': {}; choose another logging_dir", path_.string(), cause);
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace muster::detail

#include "runtime/trackers/log_file.h"

#include <fcntl.h>

#include <chrono>

#include "settings/fail.h"

namespace muster::detail {

LogFile::LogFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  std::filesystem::create_directories(path_.parent_path(), error);
  if (error) fail_writing(error.message());
  file_ = Descriptor(::open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file_) fail_writing(errno_text());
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

#pragma once

#include <filesystem>
#include <string_view>

#include "base/descriptor.h"

namespace muster::detail {

/// A file that only grows. Nothing is buffered, so a run that is killed loses no record.
class LogFile {
 public:
  /// Makes the folder too.
  explicit LogFile(std::filesystem::path path);

  void append(std::string_view record);
  /// Whether it is empty, or else ends with that byte.
  bool is_empty_or_ends_with(char byte) const;

 private:
  [[noreturn]] void fail_writing(const std::string& cause) const;

  std::filesystem::path path_;
  Descriptor file_;
};

/// Seconds since 1970.
double wall_time();

}  // namespace muster::detail

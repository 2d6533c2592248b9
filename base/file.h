#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "base/descriptor.h"

namespace muster {

/// A file that is read in pieces, so that it adds nothing to a rank's memory.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  /// One that is open already. `path` is for messages.
  InputFile(std::filesystem::path path, Descriptor file);

  const std::filesystem::path& path() const { return path_; }
  std::uint64_t size() const { return size_; }
  std::chrono::nanoseconds modified() const { return modified_; }
  /// The same on all machines that mount the file, and different for a copy.
  const std::string& identity() const { return identity_; }
  int descriptor() const { return file_.get(); }
  /// Whether it was written to since it was opened. A new file under its name does not count.
  bool has_changed() const;
  void read(std::uint64_t offset, std::span<std::byte> out) const;
  /// Shorter than `count` if the file ends first.
  std::string read_text(std::uint64_t offset, std::uint64_t count) const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
  std::uint64_t size_ = 0;
  std::chrono::nanoseconds modified_{};
  std::string identity_;
};

/// Returns once the names in the folder are on the disk.
void sync_folder(const std::filesystem::path& folder);
/// Makes a folder and those above it, so that they outlast a crash of the machine.
void make_folders(const std::filesystem::path& folder);

/// For large files that last a run: `$TMPDIR`, or else `/var/tmp`, since `/tmp` is often in memory.
std::filesystem::path scratch_folder();
/// A new file in the folder that has no name, so that nothing can leave it behind. Empty if that
/// fails, with `errno` set.
Descriptor open_nameless_file(const std::filesystem::path& folder);

/// A file that is written aside, and takes its name only when it is whole and on the disk. It gets
/// the mode of the file that it replaces.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  /// Removes the file unless it was published.
  ~OutputFile();

  void append(std::span<const std::byte> bytes);
  /// Waits for the disk.
  void close();
  void publish();

 private:
  [[noreturn]] void fail_writing() const;

  std::filesystem::path path_;
  std::filesystem::path aside_;
  Descriptor file_;
  /// The disk has not been asked yet to write the bytes from `flushed_` to `size_`.
  std::uint64_t flushed_ = 0;
  std::uint64_t size_ = 0;
  bool published_ = false;
};

/// Refuses a file that is larger than any real one of its kind.
std::string read_whole_file(const std::filesystem::path& path, std::uint64_t most_bytes);
/// By renaming, so that a full disk spares the old file, and a link its target.
void write_whole_file(const std::filesystem::path& path, std::string_view text);

}  // namespace muster

#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/fail.h"
#include "base/text.h"

namespace muster {
namespace {

std::chrono::nanoseconds time_of_writing(const struct stat& status) {
  return std::chrono::seconds(status.st_mtim.tv_sec) +
         std::chrono::nanoseconds(status.st_mtim.tv_nsec);
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
Descriptor open_to_read(const std::filesystem::path& path) {
  Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) fail("cannot open {}: {}", path.string(), errno_text());
  return file;
}

}  // namespace

InputFile::InputFile(const std::filesystem::path& path) : InputFile(path, open_to_read(path)) {}

InputFile::InputFile(std::filesystem::path path, Descriptor file)
    : path_(std::move(path)), file_(std::move(file)) {
  struct stat status{};
  if (::fstat(file_.get(), &status) != 0) {
    fail("cannot open {}: {}", path_.string(), errno_text());
  }
  if (!S_ISREG(status.st_mode)) fail("cannot read {}: it is not a regular file", path_.string());
  size_ = static_cast<std::uint64_t>(status.st_size);
  modified_ = time_of_writing(status);
  identity_ = fmt::format("{} {}.{}", status.st_ino, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

bool InputFile::has_changed() const {
  struct stat status{};
  return ::fstat(file_.get(), &status) != 0 || std::cmp_not_equal(status.st_size, size_) ||
         time_of_writing(status) != modified_;
}

void InputFile::read(std::uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(file_.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read {}: {}", path_.string(), errno_text());
    if (count == 0) fail("{} was cut off while it was being read", path_.string());
    offset += static_cast<std::uint64_t>(count);
    out = out.subspan(static_cast<std::size_t>(count));
  }
}

std::string InputFile::read_text(std::uint64_t offset, std::uint64_t count) const {
  std::string text(std::min(count, size_ - std::min(offset, size_)), '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void sync_folder(const std::filesystem::path& folder) {
  // Some file systems cannot sync a folder.
  const Descriptor opened(
      ::open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (opened && ::fsync(opened.get()) != 0 && errno != EINVAL) {
    fail("cannot write to {}: {}", folder.string(), errno_text());
  }
}

void make_folders(const std::filesystem::path& folder) {
  std::error_code error;
  if (std::filesystem::is_directory(folder, error)) return;
  if (folder.has_parent_path() && folder.has_relative_path()) make_folders(folder.parent_path());
  std::filesystem::create_directory(folder, error);
  if (error) fail("cannot make the folder '{}': {}", folder.string(), error.message());
  sync_folder(folder.parent_path());
}

std::filesystem::path scratch_folder() {
  return environment_variable("TMPDIR").value_or("/var/tmp");
}

Descriptor open_nameless_file(const std::filesystem::path& folder) {
  std::string name = folder / "muster-offload-XXXXXX";
  Descriptor file(::mkostemp(name.data(), O_CLOEXEC));
  return file && ::unlink(name.c_str()) == 0 ? std::move(file) : Descriptor();
}

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)),
      aside_(fmt::format("{}.{}.partial", path_.string(), ::getpid())),
      file_(::open(aside_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (!file_) fail_writing();
  // What the user has made private stays so. Some file systems have no modes.
  if (struct stat old{}; ::lstat(path_.c_str(), &old) == 0 && S_ISREG(old.st_mode)) {
    ::fchmod(file_.get(), old.st_mode & ACCESSPERMS);
  }
}

OutputFile::~OutputFile() {
  if (!published_) ::unlink(aside_.c_str());
}

void OutputFile::append(std::span<const std::byte> bytes) {
  if (!file_.write_all(bytes)) fail_writing();
  size_ += bytes.size();
  // So the disk works while the rest is written. It is only a hint: `close` finds any error.
  constexpr std::uint64_t kFlushBytes = std::uint64_t{8} << 20;
  if (size_ - flushed_ < kFlushBytes) return;
  ::sync_file_range(file_.get(), static_cast<off_t>(flushed_), static_cast<off_t>(size_ - flushed_),
                    SYNC_FILE_RANGE_WRITE);
  flushed_ = size_;
}

void OutputFile::close() {
  if (file_ && (::fsync(file_.get()) != 0 || ::close(file_.release()) != 0)) fail_writing();
}

void OutputFile::publish() {
  close();
  if (std::rename(aside_.c_str(), path_.c_str()) != 0) fail_writing();
  published_ = true;
  sync_folder(path_.parent_path());
}

void OutputFile::fail_writing() const { fail("cannot write {}: {}", path_.string(), errno_text()); }

std::string read_whole_file(const std::filesystem::path& path, std::uint64_t most_bytes) {
  const InputFile file(path);
  if (file.size() > most_bytes) {
    fail("cannot use {}: it is larger than {} MiB; check the path, or fetch the file again",
         path.string(), most_bytes >> 20);
  }
  return file.read_text(0, file.size());
}

void write_whole_file(const std::filesystem::path& path, std::string_view text) {
  OutputFile file(path);
  file.append(std::as_bytes(std::span(text)));
  file.publish();
}

}  // namespace muster

#pragma once

#include <ATen/core/Tensor.h>

#include <deque>

#include "base/file.h"
#include "runtime/checkpoint/manifest.h"

namespace muster::state {

/// Takes the contents of one file after another.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual void start_file(const std::string& name, std::uint64_t bytes) = 0;
  /// The tensor may have any layout, and be on any device.
  virtual void append(const at::Tensor& values) = 0;
};

class DiskSink final : public Sink {
 public:
  explicit DiskSink(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void start_file(const std::string& name, std::uint64_t bytes) override;
  void append(const at::Tensor& values) override;
  /// Returns once all files are on the disk.
  std::map<std::string, SavedFile> finish();

 private:
  struct File {
    File(const std::filesystem::path& folder, std::string its_name)
        : name(std::move(its_name)), output(folder / name) {}

    std::string name;
    OutputFile output;
    core::BlockChecksums checksums;
  };

  std::filesystem::path folder_;
  std::deque<File> files_;
};

/// A copy of the files in memory. It is kept for the next, since fresh pages are slow to fill.
class MemorySink final : public Sink {
 public:
  void rewind() { used_ = 0; }
  void start_file(const std::string& name, std::uint64_t bytes) override;
  void append(const at::Tensor& values) override;
  void replay_into(Sink& other) const;
  /// What a `DiskSink` will say of them. It takes a pass over the memory.
  std::map<std::string, SavedFile> files() const;

 private:
  struct Copy {
    std::string name;
    at::Tensor memory;
    std::int64_t filled = 0;
  };

  std::vector<Copy> copies_;
  std::size_t used_ = 0;
};

}  // namespace muster::state

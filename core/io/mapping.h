#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/file.h"

namespace muster::core {

/// A stretch of a file, as read-only memory that the system's cache supplies when it is touched.
///
/// Touching a part that has been cut off, or that the disk cannot read, would kill the process with
/// SIGBUS. Here it reads as zeros instead, so ask `is_intact` after using the memory.
class Mapping {
 public:
  /// Null if the file system cannot map files, or if thousands of mappings are alive.
  static std::unique_ptr<Mapping> make(const InputFile& file, std::uint64_t offset,
                                       std::size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  void* data() const { return data_; }
  bool is_intact() const;

  /// Where the signal's handler finds a mapping.
  struct Slot;

 private:
  Mapping(Slot& slot, void* data) : slot_(slot), data_(data) {}

  Slot& slot_;
  void* data_;
};

/// Whether the system has this stretch in its cache, as far as a few samples tell.
bool is_cached(const InputFile& file, std::uint64_t offset, std::size_t bytes);
/// Brings it into that cache, which adds next to nothing to this process's memory.
void read_ahead(const InputFile& file, std::uint64_t offset, std::size_t bytes);

}  // namespace muster::core

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/file.h"

namespace muster::core::pytorch {

/// A stretch of a file.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Reads a stretch of a file from front to back. Throws rather than leave it, or the file.
class ByteReader {
 public:
  ByteReader(const InputFile& file, Extent extent);

  const InputFile& file() const { return file_; }
  std::uint64_t position() const { return position_; }
  std::uint64_t left() const { return end_ - position_; }

  /// Passes over the next bytes, and tells where they are.
  Extent skip(std::uint64_t bytes);
  /// Valid until the next call.
  std::string_view text(std::uint64_t bytes);
  /// Little-endian and unsigned, of up to 8 bytes.
  std::uint64_t number(std::uint64_t bytes);

 private:
  const InputFile& file_;
  std::uint64_t position_;
  std::uint64_t end_;
  std::string buffer_;
  std::uint64_t buffer_offset_ = 0;
};

}  // namespace muster::core::pytorch

#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/file.h"

namespace muster::core {

/// A checkpoint's file has a checksum for each block, so that a rank need check only what it reads.
inline constexpr std::uint64_t kBlockBytes = std::uint64_t{4} << 20;

/// XXH3's 64 bits, as 16 hexadecimal digits.
std::string checksum_of(std::span<const std::byte> bytes);

/// The checksums of a stream's blocks.
class BlockChecksums {
 public:
  BlockChecksums();
  BlockChecksums(const BlockChecksums&) = delete;
  BlockChecksums& operator=(const BlockChecksums&) = delete;
  ~BlockChecksums();

  void add(std::span<const std::byte> bytes);
  std::uint64_t bytes() const { return bytes_; }
  std::vector<std::string> all() const;

 private:
  struct Hasher;

  std::unique_ptr<Hasher> hasher_;
  std::uint64_t bytes_ = 0;
  std::vector<std::string> finished_;
};

/// What a stretch of a file was saved with.
struct Checksum {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  /// A zip entry's CRC-32, or what `checksum_of` gave.
  std::variant<std::uint32_t, std::string> value;

  /// Reads the stretch.
  bool holds_for(const InputFile& file) const;
  /// The same, but it throws if not.
  void verify(const InputFile& file) const;
};

}  // namespace muster::core

#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace muster::state {

/// A file has a checksum for each block, so that a rank need check only what it reads.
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

}  // namespace muster::state

#include "runtime/state/checksum.h"

#define XXH_INLINE_ALL
#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>

namespace muster::state {
namespace {

std::string hexadecimal(std::uint64_t number) { return fmt::format("{:016x}", number); }

}  // namespace

std::string checksum_of(std::span<const std::byte> bytes) {
  return hexadecimal(XXH3_64bits(bytes.data(), bytes.size()));
}

struct BlockChecksums::Hasher {
  XXH3_state_t state{};
};

BlockChecksums::BlockChecksums() : hasher_(std::make_unique<Hasher>()) {}
BlockChecksums::~BlockChecksums() = default;

void BlockChecksums::add(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::uint64_t filled = bytes_ % kBlockBytes;
    if (filled == 0) XXH3_64bits_reset(&hasher_->state);
    const std::size_t count = std::min<std::uint64_t>(bytes.size(), kBlockBytes - filled);
    XXH3_64bits_update(&hasher_->state, bytes.data(), count);
    bytes = bytes.subspan(count);
    bytes_ += count;
    if (bytes_ % kBlockBytes == 0) {
      finished_.push_back(hexadecimal(XXH3_64bits_digest(&hasher_->state)));
    }
  }
}

std::vector<std::string> BlockChecksums::all() const {
  std::vector<std::string> checksums = finished_;
  if (bytes_ % kBlockBytes != 0) {
    checksums.push_back(hexadecimal(XXH3_64bits_digest(&hasher_->state)));
  }
  return checksums;
}

}  // namespace muster::state

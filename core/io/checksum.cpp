#include "core/io/checksum.h"

#define XXH_INLINE_ALL
#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>

#include "core/io/bad_file.h"
#include "core/io/crc32.h"

namespace muster::core {
namespace {

std::string hexadecimal(std::uint64_t number) { return fmt::format("{:016x}", number); }

template <typename Visit>
void for_each_run(const InputFile& file, const Checksum& stretch, const Visit& visit) {
  constexpr std::uint64_t kRunBytes = std::uint64_t{256} << 10;  // It stays in the cache.
  std::vector<std::byte> buffer(std::min(kRunBytes, stretch.bytes));
  for (std::uint64_t done = 0; done < stretch.bytes; done += kRunBytes) {
    const auto run = std::span(buffer).first(std::min(kRunBytes, stretch.bytes - done));
    file.read(stretch.offset + done, run);
    visit(run);
  }
}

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

bool Checksum::holds_for(const InputFile& file) const {
  if (const auto* saved = std::get_if<std::uint32_t>(&value)) {
    std::uint32_t crc = 0;
    for_each_run(file, *this,
                 [&](std::span<const std::byte> run) { crc = add_to_crc32(crc, run); });
    return crc == *saved;
  }
  BlockChecksums block;
  for_each_run(file, *this, [&](std::span<const std::byte> run) { block.add(run); });
  return block.all() == std::vector{std::get<std::string>(value)};
}

void Checksum::verify(const InputFile& file) const {
  if (holds_for(file)) return;
  refuse_damaged(file, fmt::format("its bytes {} to {} do not have the checksum that they were "
                                   "saved with",
                                   offset, offset + bytes));
}

}  // namespace muster::core

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace muster::core {

/// The CRC-32 of zip files, which starts at 0.
std::uint32_t add_to_crc32(std::uint32_t crc, std::span<const std::byte> bytes);

}  // namespace muster::core

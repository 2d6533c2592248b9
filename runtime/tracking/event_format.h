#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

// The little of Protocol Buffers and of TFRecord that writing an event file takes.
namespace muster::detail::events {

static_assert(std::endian::native == std::endian::little);

template <typename Number>
std::string bytes_of(Number number) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(Number)>>(number);
  return {bytes.begin(), bytes.end()};
}

inline std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

// A message is its fields, end to end.

inline std::string integer_field(unsigned number, std::int64_t value) {
  return varint(number << 3) + varint(static_cast<std::uint64_t>(value));
}
inline std::string double_field(unsigned number, double value) {
  return varint(number << 3 | 1) + bytes_of(value);
}
inline std::string float_field(unsigned number, float value) {
  return varint(number << 3 | 5) + bytes_of(value);
}
/// For a string or a message.
inline std::string bytes_field(unsigned number, const std::string& value) {
  return varint(number << 3 | 2) + varint(value.size()) + value;
}

/// CRC-32C, rotated and offset as TFRecord has it.
inline std::string checksum(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<std::uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82F63B78U);
  }
  return bytes_of<std::uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8U);
}

inline std::string record(const std::string& message) {
  const std::string length = bytes_of<std::uint64_t>(message.size());
  return length + checksum(length) + message + checksum(message);
}

}  // namespace muster::detail::events

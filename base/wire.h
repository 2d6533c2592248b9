#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

// Numbers as they travel between machines: eight bytes, the lowest first.
namespace muster::wire {

inline constexpr std::size_t kNumberBytes = 8;

inline std::string bytes_of(std::uint64_t number) {
  std::string bytes(kNumberBytes, '\0');
  for (std::size_t i = 0; i < kNumberBytes; ++i) bytes[i] = static_cast<char>(number >> (8 * i));
  return bytes;
}

/// The one that `bytes` starts with.
inline std::uint64_t number_in(std::string_view bytes) {
  std::uint64_t number = 0;
  for (std::size_t i = 0; i < kNumberBytes; ++i) {
    number |= std::uint64_t{static_cast<unsigned char>(bytes.at(i))} << (8 * i);
  }
  return number;
}

}  // namespace muster::wire

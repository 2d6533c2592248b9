#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

namespace muster {

/// A message of under 4 KB. A longer one keeps its start, which names the thing, and its end, which
/// has the remedy.
inline std::string abridged(std::string_view message) {
  constexpr std::size_t kLongest = 4000;
  if (message.size() <= kLongest) return std::string(message);
  const auto letter_at = [&](std::size_t place) {
    // UTF-8 has up to three bytes after a letter's first.
    for (int left = 3; left > 0 && (message[place] & 0xC0) == 0x80; --left) --place;
    return place;
  };
  const std::size_t first = letter_at(kLongest / 4);
  const std::size_t end = letter_at(message.size() - (kLongest / 8));
  return fmt::format("{} [{} bytes left out] {}", message.substr(0, first), end - first,
                     message.substr(end));
}

}  // namespace muster

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Parsed JSON takes some ten times the memory of its text, and whatever walks it recurses. So text
// from outside is surveyed first, with no memory to speak of.
namespace muster {

struct JsonLimits {
  enum class Format : std::uint8_t { kJson, kMessagePack };

  /// Numbers, strings, arrays and so on, at all levels.
  std::size_t values = 0;
  std::size_t depth = 32;
  Format format = Format::kJson;
  /// The parser itself would let the last of two equal keys win.
  bool allows_repeated_keys = true;
  /// nlohmann-json would cast one to an integer on request, even if it is out of range.
  bool allows_reals = true;
};

/// What is past the limits, as in `is nested more than 32 deep`. Comments are passed over, and
/// whether the text is valid is left to the parser.
std::optional<std::string> json_excess(std::string_view text, const JsonLimits& limits);

}  // namespace muster

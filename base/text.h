#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Text as people type it and save it.
namespace muster {

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::string_view trimmed(std::string_view text);
/// `Full-Shard` is `FULL_SHARD`, or `full_shard`.
std::string upper_snake(std::string_view text);
std::string lower_snake(std::string_view text);
/// `use_fsdp` is `--use-fsdp`.
std::string flag_for(std::string_view name);
/// The parts between separators, trimmed, without the empty ones.
std::vector<std::string> split(std::string_view text, char separator);

/// With `\x1b` for each control character, so that it cannot steer a terminal.
std::string printable(std::string_view text);
/// The same, but line ends and tabs stay.
std::string printable_lines(std::string_view text);
/// The same, with all lines but the first indented, so that a line end in a name cannot start what
/// looks like another message.
std::string printable_message(std::string_view text);
/// As one word of a POSIX shell: always in quotes, or only if it needs them.
std::string shell_quoted(std::string_view text);
std::string shell_word(std::string_view text);

using TextRows = std::vector<std::vector<std::string>>;
/// Lines of printable columns. Those for which `sides` has `>` are aligned to the right.
std::string aligned(const TextRows& rows, std::string_view sides = "", std::size_t indent = 2);

/// Takes the words that Accelerate takes, in any case.
std::optional<bool> as_boolean(std::string_view text);
/// Takes `+4`, `1_000`, and for whole numbers `1e8` and `8.0` too. Throws what it expected. For
/// `int`, `std::int64_t` and `double`.
template <typename Number>
Number parse_number(std::string_view text, Number lowest, Number highest);

/// Bytes, from `500`, `1.5GB` (powers of 1000) or `2 gib` (of 1024). Throws what it expected.
std::uint64_t parse_size(std::string_view text);

/// As in `236 B` and `147.24 MiB`.
std::string size_text(std::uint64_t bytes);
/// As `parse_size` reads it, rounded up: `148MiB`.
std::string size_argument(std::uint64_t bytes);

/// Whether all of `name` fits a shell pattern, in which `*` passes over dots too.
bool matches_pattern(const std::string& pattern, const std::string& name);
bool matches_any(const std::vector<std::string>& patterns, const std::string& name);

/// The value of an environment variable, unless it is unset or empty.
std::optional<std::string> environment_variable(const std::string& name);

/// The same, for a variable that must hold a whole number within the given bounds.
std::optional<int> integer_variable(const std::string& name, int lowest, int highest);

/// Replaces the `~` of `~/file`, which no shell does in a file or after `--flag=`.
std::string with_home(std::string_view path);

struct Likeness {
  std::string name;
  /// How many letters would have to be added, removed or changed.
  std::size_t edits = 0;
};
/// `names` must not be empty.
Likeness nearest(std::string_view word, const std::vector<std::string>& names);

/// Without a byte-order mark, and with `\n` for every kind of line end. `kind` is for messages.
std::string read_text_file(const std::filesystem::path& file, std::string_view kind,
                           std::size_t most_kib);

}  // namespace muster

#include "base/text.h"

#include <fnmatch.h>
#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <map>
#include <numeric>
#include <utility>

#include "base/abridged.h"
#include "base/fail.h"

namespace muster {
namespace {

constexpr std::array kBinaryUnits = {"B", "KiB", "MiB", "GiB", "TiB"};

/// The largest unit of which `bytes` makes at least `least`.
std::size_t unit_for(std::uint64_t bytes, std::uint64_t least) {
  std::size_t unit = 0;
  while (unit + 1 < kBinaryUnits.size() && bytes >> (10 * (unit + 1)) >= least) ++unit;
  return unit;
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

template <typename Number>
std::optional<Number> exactly(const std::string& text) {
  Number value{};
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, value);
  return error == std::errc{} && end == last ? std::optional(value) : std::nullopt;
}

std::size_t edits_between(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t changed = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({changed, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string escaped(std::string_view text, std::string_view kept) {
  std::string result;
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    if ((code >= ' ' && code != 0x7f) || kept.find(c) != std::string_view::npos) {
      result += c;
    } else {
      result += fmt::format("\\x{:02x}", code);
    }
  }
  return result;
}

}  // namespace

std::string printable(std::string_view text) { return escaped(text, ""); }
std::string printable_lines(std::string_view text) { return escaped(text, "\n\t"); }

std::string printable_message(std::string_view text) {
  std::string result;
  for (const char c : printable_lines(text)) {
    if (result.ends_with('\n') && c != '\n' && c != ' ') result += "  ";
    result += c;
  }
  return abridged(result);
}

std::string shell_quoted(std::string_view text) {
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-+=.,:/@").find(static_cast<char>(c)) != std::string_view::npos;
  };
  const bool is_bare = !text.empty() && text.front() != '=' && std::ranges::all_of(text, is_plain);
  return is_bare ? std::string(text) : shell_quoted(text);
}

std::string aligned(const TextRows& rows, std::string_view sides, std::size_t indent) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], printable(row[i]).size());
    }
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line(indent, ' ');
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += i < sides.size() && sides[i] == '>'
                  ? fmt::format("{:>{}}  ", printable(row[i]), widths[i])
                  : fmt::format("{:<{}}  ", printable(row[i]), widths[i]);
    }
    text += line.erase(line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const auto first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string lower_snake(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    c = c == '-' ? '_' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  return result;
}

std::string upper_snake(std::string_view text) {
  std::string result = lower_snake(text);
  for (char& c : result) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return result;
}

std::string flag_for(std::string_view name) {
  std::string flag = fmt::format("--{}", name);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const auto end = std::min(text.find(separator), text.size());
    if (const auto part = trimmed(text.substr(0, end)); !part.empty()) parts.emplace_back(part);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

std::optional<bool> as_boolean(std::string_view text) {
  const std::string word = lower_snake(text);
  for (const char* yes : {"y", "yes", "t", "true", "on", "1"}) {
    if (word == yes) return true;
  }
  for (const char* no : {"n", "no", "f", "false", "off", "0"}) {
    if (word == no) return false;
  }
  return std::nullopt;
}

template <typename Number>
Number parse_number(std::string_view text, Number lowest, Number highest) {
  std::string plain;
  for (std::size_t i = text.starts_with('+') ? 1 : 0; i < text.size(); ++i) {
    const bool groups_digits = text[i] == '_' && i > 0 && i + 1 < text.size() &&
                               is_digit(text[i - 1]) && is_digit(text[i + 1]);
    if (!groups_digits) plain += text[i];
  }
  std::optional<Number> value = exactly<Number>(plain);
  if constexpr (std::is_integral_v<Number>) {
    constexpr double kLargestExact = 0x1p53;
    const double real = exactly<double>(plain).value_or(0.5);
    // 2.000 is two thousand in half of Europe.
    const bool is_ambiguous = plain.size() > 4 && plain.ends_with(".000");
    if (!value && !is_ambiguous && real == std::trunc(real) &&
        std::abs(real) <= std::min(kLargestExact, static_cast<double>(highest))) {
      value = static_cast<Number>(real);
    }
  }
  const bool is_in_range = value && *value >= lowest && *value <= highest;
  if (!is_in_range) {
    fail("expected a {}number from {} to {}", std::is_integral_v<Number> ? "whole " : "", lowest,
         highest);
  }
  return *value;
}

template int parse_number(std::string_view, int, int);
template std::int64_t parse_number(std::string_view, std::int64_t, std::int64_t);
template double parse_number(std::string_view, double, double);

std::uint64_t parse_size(std::string_view text) {
  constexpr double kLargest = 1e18;
  static const std::map<std::string, double> units = {
      {"", 1},      {"B", 1},        {"KB", 1e3},     {"MB", 1e6},     {"GB", 1e9},
      {"TB", 1e12}, {"KIB", 0x1p10}, {"MIB", 0x1p20}, {"GIB", 0x1p30}, {"TIB", 0x1p40}};
  text = trimmed(text);
  const std::size_t digits = text.find_last_of("0123456789.") + 1;
  const auto number = exactly<double>(std::string(text.substr(0, digits)));
  const auto unit = units.find(upper_snake(trimmed(text.substr(digits))));
  if (!number || unit == units.end() || *number < 0 || *number * unit->second > kLargest) {
    fail("expected a size such as 500MB, 5GB or 2GiB");
  }
  return static_cast<std::uint64_t>(*number * unit->second);
}

std::string size_text(std::uint64_t bytes) {
  const std::size_t unit = unit_for(bytes, 1);
  const auto scale = static_cast<double>(std::uint64_t{1} << (10 * unit));
  return fmt::format("{:.{}f} {}", static_cast<double>(bytes) / scale, unit == 0 ? 0 : 2,
                     kBinaryUnits[unit]);
}

std::string size_argument(std::uint64_t bytes) {
  const std::size_t unit = unit_for(bytes, 10);
  const std::uint64_t scale = std::uint64_t{1} << (10 * unit);
  return fmt::format("{}{}", (bytes + scale - 1) / scale, kBinaryUnits[unit]);
}

bool matches_pattern(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool matches_any(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(
      patterns, [&](const std::string& pattern) { return matches_pattern(pattern, name); });
}

std::optional<std::string> environment_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> integer_variable(const std::string& name, int lowest, int highest) {
  const auto text = environment_variable(name);
  if (!text) return std::nullopt;
  try {
    return parse_number(trimmed(*text), lowest, highest);
  } catch (const Error& error) {
    fail("{} is '{:.200}': {}", name, *text, error.what());
  }
}

std::string with_home(std::string_view path) {
  const auto home = environment_variable("HOME");
  if (!home || (path != "~" && !path.starts_with("~/"))) return std::string(path);
  return fmt::format("{}{}", *home, path.substr(1));
}

Likeness nearest(std::string_view word, const std::vector<std::string>& names) {
  constexpr std::size_t kLongestWord = 100;
  Likeness best{.edits = SIZE_MAX};
  for (const std::string& name : names) {
    const std::size_t edits = edits_between(word.substr(0, kLongestWord), name);
    if (edits < best.edits) best = {name, edits};
  }
  return best;
}

std::string read_text_file(const std::filesystem::path& file, std::string_view kind,
                           std::size_t most_kib) {
  const auto refuse = [&](const std::string& cause) {
    fail("cannot read the {} {}: {}", kind, file.string(), cause);
  };
  std::ifstream stream(file);
  std::string bytes((most_kib << 10) + 1, '\0');
  stream.read(bytes.data(), std::ssize(bytes));
  if (stream) refuse(fmt::format("it is larger than {} KiB; check the path", most_kib));
  if (!stream.eof()) refuse(errno_text());
  bytes.resize(static_cast<std::size_t>(stream.gcount()));
  if (bytes.find('\0') != std::string::npos) {
    refuse("it is not UTF-8 text (UTF-16, perhaps); save it as UTF-8");
  }
  std::string text;
  for (std::size_t i = bytes.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
       i < bytes.size(); ++i) {
    if (bytes.compare(i, 2, "\r\n") != 0) text += bytes[i] == '\r' ? '\n' : bytes[i];
  }
  return text;
}

}  // namespace muster

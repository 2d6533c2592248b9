#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "configuration/layer.h"

// Config files as keys and values, whatever their syntax.
namespace muster::configuration {

inline constexpr std::size_t kLargestFileKib = 256;
inline constexpr int kDeepestNesting = 16;

/// A key with its value, or a flag with its own.
struct Entry {
  /// The keys above it, with dots between. This and `key` are in lower case, with underscores.
  std::string section;
  std::string key;
  /// Trimmed. A list has commas between its elements. Empty for a null and an empty section.
  std::string text;
  Origin origin;
  bool is_list = false;
  /// As in `Given`.
  bool may_be_idle = false;
};
using Document = std::vector<Entry>;

enum class Syntax : std::uint8_t { kToml, kYaml };

struct ConfigText {
  std::string file;
  std::string text;
  Syntax syntax{};
};

/// What the file's name says, if anything. JSON counts as YAML.
std::optional<Syntax> syntax_by_name(const std::filesystem::path& file);
ConfigText read_config_text(const std::filesystem::path& file);
Document parse_yaml(const ConfigText& source);

/// The entry as the value of a setting. Throws if it is a list, and the setting takes none.
Given value_for(const Setting& setting, const Entry& entry);
/// Names the entry, and the nearest of the valid names.
std::string unknown_key_message(const Entry& entry, const std::vector<std::string>& valid);
/// Gives the likely cause in place of the parser's `complaint`, if it is one that is hard to see.
[[noreturn]] void fail_syntax(const ConfigText& source, std::size_t line, std::string complaint);
[[noreturn]] void fail_too_deep(const std::string& file);

}  // namespace muster::configuration

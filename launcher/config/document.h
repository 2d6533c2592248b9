#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "launcher/config/layer.h"

// Config files as keys and values, whatever their syntax.
namespace muster::configuration {

inline constexpr std::size_t kLargestFileKib = 256;
inline constexpr int kDeepestNesting = 16;
/// Keys and values together. YAML's aliases let a small file stand for any number of them.
inline constexpr std::size_t kMaxValues = 2000;
/// The text of an element of a list that has elements itself.
inline constexpr const char* kNestedValues = "(nested values)";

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

/// A key of a file, with no value yet. Throws if the name is too long to be one.
Entry entry_at(const std::string& section, std::string_view name, const std::string& file,
               int line);
/// Its section and its key, with a dot between.
std::string path_of(const Entry& entry);

/// The keys of one section that have keys under them. Python would drop all of those where such a
/// key comes again.
class SectionKeys {
 public:
  void add_section(const Entry& entry) { origins_.emplace(entry.key, entry.origin); }
  void require_no_section(const Entry& entry) const;

 private:
  std::map<std::string, Origin> origins_;
};

enum class Syntax : std::uint8_t { kToml, kYaml, kJson };

struct ConfigText {
  std::string file;
  std::string text;
  Syntax syntax{};
};

/// What the file's name says, if anything.
std::optional<Syntax> syntax_by_name(const std::filesystem::path& file);
ConfigText read_config_text(const std::filesystem::path& file);
Document parse_yaml(const ConfigText& source);
/// Comments are passed over.
Document parse_json(const ConfigText& source);

/// The entry as the value of a setting. Throws if it is a list, and the setting takes none.
Given value_for(const Setting& setting, const Entry& entry);
/// Names the entry, and the nearest of the valid names.
std::string unknown_key_message(const Entry& entry, const std::vector<std::string>& valid);
/// Gives the likely cause in place of the parser's `complaint`, if it is one that is hard to see.
[[noreturn]] void fail_syntax(const ConfigText& source, std::size_t line, std::string complaint);
[[noreturn]] void fail_too_deep(const std::string& file);
[[noreturn]] void fail_too_many_values(const std::string& file);

}  // namespace muster::configuration

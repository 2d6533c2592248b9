#include "launcher/config/document.h"

#include <sstream>

#include "base/fail.h"
#include "base/text.h"

namespace muster::configuration {
namespace {

/// Goes by how JSON starts, and else by whether the first key has `=` or `:` after it.
Syntax syntax_by_content(const std::string& text) {
  if (trimmed(text).starts_with('{') || trimmed(text).starts_with('/')) return Syntax::kJson;
  for (const std::string& line : split(text, '\n')) {
    const auto sign = line.find_first_of("=:");
    if (line.starts_with('#') || sign == std::string::npos) continue;
    return line[sign] == '=' ? Syntax::kToml : Syntax::kYaml;
  }
  return Syntax::kToml;
}

const char* name_of(Syntax syntax) {
  if (syntax == Syntax::kToml) return "TOML";
  return syntax == Syntax::kYaml ? "YAML" : "JSON";
}

}  // namespace

Entry entry_at(const std::string& section, std::string_view name, const std::string& file,
               int line) {
  constexpr std::size_t kLongestKey = 256;
  name = trimmed(name);
  Entry entry{.section = section,
              .key = lower_snake(name),
              .origin = {Level::kFile, std::string(name), file, line}};
  if (name.size() > kLongestKey) {
    fail("the key {} has {} characters, and none that is valid has over {}; check the path",
         entry.origin.describe(), name.size(), kLongestKey);
  }
  return entry;
}

std::string path_of(const Entry& entry) {
  return entry.section.empty() ? entry.key : entry.section + "." + entry.key;
}

void SectionKeys::require_no_section(const Entry& entry) const {
  if (const auto first = origins_.find(entry.key); first != origins_.end()) {
    fail("{} and {} are the same section; join them", first->second.describe(),
         entry.origin.describe());
  }
}

std::optional<Syntax> syntax_by_name(const std::filesystem::path& file) {
  const std::string ending = lower_snake(file.extension().string());
  if (ending == ".toml") return Syntax::kToml;
  if (ending == ".yaml" || ending == ".yml") return Syntax::kYaml;
  if (ending == ".json") return Syntax::kJson;
  return std::nullopt;
}

ConfigText read_config_text(const std::filesystem::path& file) {
  std::string text = read_text_file(file, "config file", kLargestFileKib);
  const Syntax syntax = syntax_by_name(file).value_or(syntax_by_content(text));
  return {file, std::move(text), syntax};
}

Given value_for(const Setting& setting, const Entry& entry) {
  if (entry.is_list && setting.codec.type != Codec::Type::kList) {
    fail("{} is a list, but takes one value", entry.origin.describe());
  }
  return {entry.text, entry.origin};
}

std::string unknown_key_message(const Entry& entry, const std::vector<std::string>& valid) {
  return fmt::format("unknown key {}; the nearest valid name is {}", entry.origin.describe(),
                     nearest(entry.key, valid).name);
}

void fail_syntax(const ConfigText& source, std::size_t line, std::string complaint) {
  const bool is_json = source.syntax == Syntax::kJson;
  std::istringstream lines(source.text);
  std::string text;
  std::size_t number = 0;
  std::size_t culprit = line;
  // A parser may notice a line late.
  while (number < line && std::getline(lines, text)) {
    if (++number + 1 < line) continue;
    const std::string_view start = trimmed(text);
    const char* cause = nullptr;
    if (source.syntax == Syntax::kYaml && text.starts_with('\t') &&
        !trimmed(source.text).starts_with('{')) {
      cause = "it is indented with a tab; use spaces";
    } else if (start.starts_with("```") || start.starts_with(is_json ? "#" : "//")) {
      cause = is_json ? "remove this line" : "remove this line, or make it a comment with #";
    } else if (!start.starts_with('#') && text.find("\xC2\xA0") != std::string::npos) {
      cause = "it has a no-break space, as text from web pages does; type the line again";
    }
    if (cause != nullptr) std::tie(complaint, culprit) = std::pair(cause, number);
  }
  fail("{}, line {}: not valid {}: {}", source.file, std::min(culprit, number),
       name_of(source.syntax), complaint);
}

void fail_too_deep(const std::string& file) {
  fail("{} is nested more than {} levels deep, which no config file is; check the path", file,
       kDeepestNesting);
}

void fail_too_many_values(const std::string& file) {
  fail("{} has more than {} keys and values, or {} KiB of them; check the path", file, kMaxValues,
       kLargestFileKib);
}

}  // namespace muster::configuration

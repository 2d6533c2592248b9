#include "launcher/config/toml_file.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/stat.h>

// toml++ asserts things that a wrong file makes untrue, such as that a key follows `[`, and then
// reports that error properly. With NDEBUG it would let the compiler assume them instead.
#pragma push_macro("NDEBUG")
#undef NDEBUG
#define TOML_ASSERT(expression) static_assert(true)
#include <toml++/toml.h>
#pragma pop_macro("NDEBUG")

#include <algorithm>
#include <climits>
#include <sstream>

#include "base/descriptor.h"
#include "base/fail.h"
#include "base/text.h"
#include "launcher/config/toml_editor.h"

namespace muster::configuration {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kVersionKey = "format_version";

/// toml++ 3 has undefined behaviour where it asks whether a character beyond ASCII is a space: that
/// is, outside strings and comments, and after a backslash that ends a line. This puts in the place
/// of each such character one that is harmless everywhere else, and an error there.
std::string masked(std::string_view text) {
  std::string plain;
  bool follows_backslash = false;
  bool is_continued = false;
  for (const char byte : text) {
    const char mask = is_continued ? '\x01' : '?';
    plain += (byte & 0x80) == 0 ? byte : mask;
    const bool is_blank = byte == ' ' || byte == '\t' || byte == '\n';
    is_continued = is_blank && (is_continued || (follows_backslash && byte == '\n'));
    follows_backslash = byte == '\\' || (follows_backslash && is_blank);
  }
  return plain;
}

/// The parser would name the mask, which the user has not typed.
std::string complaint_of(const toml::parse_error& error, const ConfigText& source) {
  std::istringstream lines(source.text);
  std::string line;
  for (auto left = error.source().begin.line; left > 0; --left) std::getline(lines, line);
  // In the masked text, a column is a byte.
  const std::size_t at = error.source().begin.column - 1;
  const bool is_masked = at < line.size() && (line[at] & 0x80) != 0;
  if (!is_masked) return std::string(error.description());
  if (masked(source.text).find('\x01') != std::string::npos &&
      trimmed(line.substr(0, at)).empty()) {
    return "Muster takes only ASCII as the first letter after a backslash that ends a line, so "
           "join the two lines";
  }
  return "a curly quote, an accented letter or the like stands where only ASCII may";
}

toml::table parse_table(const ConfigText& source) {
  // toml++ limits the nesting of values, but follows a dotted key until the stack runs out.
  constexpr std::ptrdiff_t kMaxDots = 2000;
  std::ptrdiff_t dots = 0;
  for (const std::string& line : split(source.text, '\n')) {
    if (!line.starts_with('#')) dots += std::ranges::count(line, '.');
  }
  if (dots > kMaxDots) fail_too_deep(source.file);
  try {
    std::ignore = toml::parse(masked(source.text));
    return toml::parse(source.text);
  } catch (const toml::parse_error& error) {
    if (error.description().find("nested") != std::string_view::npos) fail_too_deep(source.file);
    fail_syntax(source, error.source().begin.line,
                fmt::format("{}. Write key = value, with text in quotes, and true and false in "
                            "lower case",
                            complaint_of(error, source)));
  }
}

std::string scalar_text(const toml::node& node, const Origin& origin) {
  if (const auto* text = node.as_string()) return std::string(trimmed(text->get()));
  if (const auto* whole = node.as_integer()) return fmt::to_string(whole->get());
  if (const auto* real = node.as_floating_point()) return fmt::to_string(real->get());
  if (const auto* flag = node.as_boolean()) return fmt::to_string(flag->get());
  fail("{} must be a number, true, false, text in quotes, or a plain list of those",
       origin.describe());
}

Entry entry_of(const toml::key& key, const toml::node& node, const std::string& file) {
  Entry entry{.key = lower_snake(trimmed(key.str())),
              .origin = {Level::kFile, std::string(key.str()), file,
                         static_cast<int>(key.source().begin.line)},
              .is_list = node.is_array()};
  if (node.is_table()) {
    fail("{} is a table, but Muster's keys all stand at the top, with their whole names",
         entry.origin.describe());
  }
  if (const toml::array* list = node.as_array()) {
    std::vector<std::string> elements;
    for (const toml::node& element : *list) elements.push_back(scalar_text(element, entry.origin));
    entry.text = fmt::to_string(fmt::join(elements, ","));
  } else {
    entry.text = scalar_text(node, entry.origin);
  }
  return entry;
}

void check_version(const Entry& entry) {
  int version = 0;
  try {
    version = parse_number(entry.text, 1, INT_MAX);
  } catch (const Error&) {
    fail("{} is '{:.200}': expected {}", entry.origin.describe(), entry.text, kFormatVersion);
  }
  if (version > kFormatVersion) {
    fail("{} is {}, but this Muster reads formats up to {}; use a newer Muster, or another file",
         entry.origin.describe(), version, kFormatVersion);
  }
}

std::string toml_string(const std::string& text) {
  std::ostringstream stream;
  stream << toml::toml_formatter(toml::value<std::string>(text),
                                 toml::format_flags::allow_unicode_strings);
  return stream.str();
}

/// TOML is UTF-8, so toml++ would turn other bytes into other characters.
void require_utf8(const Setting& setting, const std::string& text) {
  try {
    if (toml::parse("text = " + toml_string(text))["text"] == text) return;
  } catch (const toml::parse_error&) {  // NOLINT(bugprone-empty-catch): refused below.
  }
  fail("{} is not UTF-8 text, so it cannot be saved; type it again", setting.name);
}

std::string toml_value(const Setting& setting, const std::string& text) {
  require_utf8(setting, text);
  switch (setting.codec.type) {
    case Codec::Type::kBoolean:
    case Codec::Type::kInteger:
    case Codec::Type::kReal:
      return text.empty() ? setting.codec.value_name : text;
    case Codec::Type::kList: {
      std::vector<std::string> elements = split(text, ',');
      std::ranges::transform(elements, elements.begin(), toml_string);
      return fmt::format("[{}]", fmt::join(elements, ", "));
    }
    default:
      return toml_string(text);
  }
}

std::string comment_lines(const std::string& text) {
  constexpr std::size_t kWidth = 80;
  std::string lines;
  std::string line = "#";
  for (const std::string& word : split(text, ' ')) {
    if (line.size() + 1 + word.size() > kWidth) lines += std::exchange(line, "#") + "\n";
    line += " " + word;
  }
  return lines + line + "\n";
}

std::string help_lines(const Setting& setting) {
  std::string help = setting.help;
  if (setting.codec.type == Codec::Type::kWord) {
    help += fmt::format(" One of {}.", fmt::join(split(setting.codec.value_name, '|'), ", "));
  }
  return comment_lines(help);
}

/// That of the layer, or else the default.
std::string value_in(const Layer& layer, const Setting& setting) {
  const auto given = layer.find(setting.name);
  // A path keeps its ~, so that the file serves on other machines.
  const bool is_verbatim = given != layer.end() && setting.codec.type == Codec::Type::kPath;
  return toml_value(setting, is_verbatim ? given->second.text
                                         : setting.print(settings_of(layer, {setting.name})));
}

/// A file with comments, as it is before it is written again.
struct CommentedFile {
  ConfigText source;
  Layer layer;
};

std::map<std::string, TomlEditor::Span> value_spans(const std::string& text) {
  std::map<std::string, TomlEditor::Span> spans;
  // In the masked text, a column is a byte.
  const toml::table table = toml::parse(masked(text));
  for (const auto& [key, node] : table) {
    const toml::source_region& at = node.source();
    spans[lower_snake(trimmed(key.str()))] = {at.begin.line - 1, at.end.line - 1,
                                              at.begin.column - 1, at.end.column - 1};
  }
  return spans;
}

bool has_same_value(const Layer& old, const Layer& layer, const std::string& name) {
  try {
    return old.contains(name) && settings_of(old, {name}) == settings_of(layer, {name});
  } catch (const Error&) {
    return false;  // The old value is not valid.
  }
}

std::string edited(const CommentedFile& old, const Layer& layer) {
  TomlEditor editor(old.source.text, value_spans(old.source.text));
  for (const Setting& setting : setting_table()) {
    if (!layer.contains(setting.name)) {
      if (old.layer.contains(setting.name)) editor.remove(setting.name);
    } else if (!has_same_value(old.layer, layer, setting.name)) {
      editor.set(setting.name, value_in(layer, setting), help_lines(setting));
    }
  }
  const ConfigText result{old.source.file, editor.text(), Syntax::kToml};
  if (result.text.size() > kLargestFileKib << 10 ||
      settings_of(read_toml(result)) != settings_of(layer)) {
    fail("cannot change {} and keep its comments; edit it, or name another file with --config-file",
         result.file);
  }
  return result.text;
}

fs::path keep_copy(const fs::path& file) {
  std::error_code error;
  fs::path copy = file.string() + ".old";
  for (int number = 2; fs::exists(fs::symlink_status(copy, error)); ++number) {
    copy = fmt::format("{}.old{}", file.string(), number);
  }
  if (!fs::copy_file(file, copy, error)) {
    fail("cannot keep {} as {}: {}", file.string(), copy.string(), error.message());
  }
  return copy;
}

void replace_file(const fs::path& name, std::string_view text) {
  const auto refuse = [&](const std::string& cause) {
    fail("cannot write {}: {}", name.string(), cause);
  };
  std::error_code error;
  // Through a link, as people keep their config files in a repository.
  const fs::path file = fs::weakly_canonical(fs::absolute(name), error);
  if (!error) fs::create_directories(file.parent_path(), error);
  if (error) refuse(error.message());
  struct stat old{};
  const bool exists = ::stat(file.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) refuse("it is not a regular file");

  const std::string aside = fmt::format("{}.{}.partial", file.string(), ::getpid());
  const Descriptor out(::open(aside.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  const bool is_well = out && (!exists || ::fchmod(out.get(), old.st_mode & ALLPERMS) == 0) &&
                       out.write_all(std::as_bytes(std::span(text)));
  if (is_well && ::fsync(out.get()) == 0 && ::rename(aside.c_str(), file.c_str()) == 0) return;
  const std::string cause = errno_text();
  ::unlink(aside.c_str());
  refuse(cause);
}

}  // namespace

Layer read_toml(const ConfigText& source) {
  const toml::table table = parse_table(source);
  // First, because a newer format explains any other surprise.
  for (const auto& [key, node] : table) {
    if (lower_snake(key.str()) == kVersionKey) check_version(entry_of(key, node, source.file));
  }
  Layer layer;
  for (const auto& [key, node] : table) {
    const Entry entry = entry_of(key, node, source.file);
    if (entry.key == kVersionKey) continue;
    const Setting* setting = find_setting(entry.key);
    if (setting == nullptr) {
      std::vector<std::string> valid = {std::string(kVersionKey)};
      for (const Setting& known : setting_table()) valid.push_back(known.name);
      throw Error(unknown_key_message(entry, valid));
    }
    if (const auto [first, is_new] = layer.emplace(entry.key, value_for(*setting, entry));
        !is_new) {
      fail("{} and {} are the same setting; keep one", first->second.origin.describe(),
           entry.origin.describe());
    }
  }
  return layer;
}

std::string toml_text(const Layer& layer) {
  std::string text = comment_lines(
      "Settings for muster launch. Flags and MUSTER_* variables override them. A setting that is "
      "commented out has its default.");
  text += fmt::format("{} = {}\n", kVersionKey, kFormatVersion);
  std::string group;
  for (const Setting& setting : setting_table()) {
    if (std::exchange(group, setting.group) != setting.group) {
      text += fmt::format("\n# {:-<78}\n", fmt::format("--- {} ", group));
    }
    text += fmt::format("\n{}{}{} = {}\n", help_lines(setting),
                        layer.contains(setting.name) ? "" : "# ", setting.name,
                        value_in(layer, setting));
  }
  return text;
}

void check_toml_name(const fs::path& file) {
  if (syntax_by_name(file).value_or(Syntax::kToml) != Syntax::kToml) {
    fail(
        "Muster writes TOML, so it cannot save to {0}; give --config-file a name that ends in "
        ".toml. To convert Accelerate's file: muster config import {0} --config-file {1}",
        file.string(), fs::path(file).replace_extension(".toml").string());
  }
}

std::optional<fs::path> write_toml(const fs::path& file, const Layer& layer) {
  check_toml_name(file);
  const std::string fresh = toml_text(layer);
  std::optional<CommentedFile> old;
  std::optional<fs::path> copy;
  if (std::error_code ignored; fs::is_regular_file(file, ignored)) {
    try {
      ConfigText source = read_config_text(file);
      Layer values = read_toml(source);
      if (source.text.find('#') != std::string::npos) {
        old = CommentedFile{std::move(source), std::move(values)};
      }
    } catch (const Error&) {
      copy = keep_copy(file);
    }
  }
  replace_file(file, old ? edited(*old, layer) : fresh);
  return copy;
}

}  // namespace muster::configuration

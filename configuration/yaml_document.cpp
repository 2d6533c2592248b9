#include <fmt/ranges.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cctype>
#include <sstream>

#include "configuration/accelerate_keys.h"
#include "configuration/document.h"
#include "settings/fail.h"
#include "settings/text.h"

namespace muster::configuration {
namespace {

/// Aliases let a small file stand for any number of them.
constexpr std::size_t kMostYamlValues = 2000;

/// Refuses what is too deep before a tree is built of it, and counts the values.
class Survey final : public YAML::EventHandler {
 public:
  explicit Survey(std::string file) : file_(std::move(file)) {}
  int values() const { return values_; }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnAlias(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnScalar(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                const std::string& /*value*/) override {
    ++values_;
  }
  void OnSequenceStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/,
                       YAML::anchor_t /*anchor*/, YAML::EmitterStyle::value /*style*/) override {
    descend();
  }
  void OnSequenceEnd() override { --depth_; }
  void OnMapStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {
    descend();
  }
  void OnMapEnd() override { --depth_; }

 private:
  void descend() {
    if (++depth_ > kDeepestNesting) fail_too_deep(file_);
  }

  std::string file_;
  int depth_ = 0;
  int values_ = 0;
};

/// JSON has no comments, but people write them. Each line keeps its number. Other text stays as it
/// is.
std::string without_json_comments(const std::string& text) {
  constexpr std::string_view kBeforeComment = " \t\n,{}[]\"";
  std::string kept;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const std::string_view rest = std::string_view(text).substr(i);
    const bool may_start =
        !in_string && (kept.empty() || kBeforeComment.find(kept.back()) != std::string::npos);
    if (may_start && rest.starts_with("//")) {
      i = std::min(text.find('\n', i), text.size()) - 1;
    } else if (may_start && rest.starts_with("/*")) {
      const std::string_view comment = rest.substr(0, rest.find("*/", 2));
      kept.append(static_cast<std::size_t>(std::ranges::count(comment, '\n')), '\n');
      i += comment.size() + 1;
    } else if (in_string && rest.starts_with('\\')) {
      kept += rest.substr(0, 2);
      ++i;
    } else {
      in_string = in_string != (text[i] == '"');
      kept += text[i];
    }
  }
  return trimmed(kept).starts_with('{') ? kept : text;
}

/// YAML takes `key:value` for a word, and fails on a later line or not at all.
void refuse_tight_colons(const ConfigText& source) {
  if (trimmed(source.text).starts_with('{')) return;
  std::istringstream lines(source.text);
  std::size_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    const std::string_view start = trimmed(line);
    const std::size_t colon = start.find(':');
    if (colon == std::string_view::npos || colon + 1 == start.size()) continue;
    const std::string key = lower_snake(start.substr(0, colon));
    if (std::isspace(static_cast<unsigned char>(start[colon + 1])) == 0 &&
        (find_setting(key) != nullptr || find_setting("fsdp_" + key) != nullptr ||
         find_accelerate_key(key) != nullptr)) {
      fail_syntax(source, number, fmt::format("put a space after the colon of {}:", key));
    }
  }
}

YAML::Node load_one_document(const ConfigText& source) {
  try {
    // Without the end marker, yaml-cpp lets a quote that is never closed take the rest of the file.
    std::istringstream stream(source.text + "\n...\n");
    YAML::Parser parser(stream);
    Survey first(source.file);
    Survey second(source.file);
    parser.HandleNextDocument(first);
    parser.HandleNextDocument(second);
    if (second.values() > 0) fail("{} holds more than one document; keep one", source.file);
    return YAML::Load(source.text);
  } catch (const YAML::Exception& error) {
    fail_syntax(source, static_cast<std::size_t>(std::max(error.mark.line, 0)) + 1,
                error.msg == YAML::ErrorMsg::DOC_IN_SCALAR ? "a quote is never closed" : error.msg);
  }
}

class Flattener {
 public:
  explicit Flattener(std::string file) : file_(std::move(file)) {}

  Document flatten(const YAML::Node& root) && {
    add_map(root, "", 1);
    return std::move(document_);
  }

 private:
  void add_map(const YAML::Node& map, const std::string& section, int depth) {
    if (depth > kDeepestNesting) fail_too_deep(file_);
    for (const auto& pair : map) {
      const std::string name(trimmed(text_of(pair.first)));
      const YAML::Node& value = pair.second;
      Entry entry{.section = section,
                  .key = lower_snake(name),
                  .origin = {Level::kFile, name, file_, pair.first.Mark().line + 1}};
      if (value.IsMap() && name == "<<") {
        add_map(value, section, depth + 1);
      } else if (value.IsMap() && value.size() > 0) {
        add_map(value, section.empty() ? entry.key : section + "." + entry.key, depth + 1);
      } else {
        entry.text = value.IsSequence() ? list_text(value) : std::string(trimmed(text_of(value)));
        entry.is_list = value.IsSequence() && value.size() > 0;
        document_.push_back(std::move(entry));
      }
    }
  }

  std::string list_text(const YAML::Node& list) {
    std::vector<std::string> elements;
    for (const YAML::Node& element : list) elements.push_back(text_of(element));
    return fmt::to_string(fmt::join(elements, ","));
  }

  /// Scalars stay as they were written, so an unquoted `no` is not taken for a boolean.
  std::string text_of(const YAML::Node& node) {
    bytes_ += node.IsScalar() ? node.Scalar().size() : 0;
    if (++values_ > kMostYamlValues || bytes_ > kLargestFileKib << 10) {
      fail("{} has more than {} keys and values, or {} KiB of them; check the path", file_,
           kMostYamlValues, kLargestFileKib);
    }
    if (node.IsScalar()) return node.Scalar();
    return node.size() == 0 ? "" : "(nested values)";
  }

  std::string file_;
  Document document_;
  std::size_t values_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace

Document parse_yaml(const ConfigText& source) {
  const ConfigText plain{source.file, without_json_comments(source.text), source.syntax};
  refuse_tight_colons(plain);
  const YAML::Node root = load_one_document(plain);
  if (root.IsNull()) fail("{} is empty; check the path", source.file);
  if (!root.IsMap()) {
    fail(
        "{} does not consist of `key: value` lines; a file in TOML needs a name that ends in .toml",
        source.file);
  }
  return Flattener(source.file).flatten(root);
}

}  // namespace muster::configuration

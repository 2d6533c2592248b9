#include <fmt/ranges.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cctype>
#include <sstream>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/config/accelerate_keys.h"
#include "launcher/config/document.h"

namespace muster::configuration {
namespace {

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
    SectionKeys keys;
    // A key comes before one that is merged in, wherever they stand.
    for (const auto& pair : map) {
      if (!is_merge(pair.first, pair.second)) continue;
      count(0);
      add_map(pair.second, section, depth + 1);
    }
    for (const auto& pair : map) {
      const YAML::Node& value = pair.second;
      if (is_merge(pair.first, value)) continue;
      Entry entry = entry_at(section, text_of(pair.first), file_, pair.first.Mark().line + 1);
      keys.require_no_section(entry);
      if (value.IsMap() && value.size() > 0) {
        keys.add_section(entry);
        add_map(value, path_of(entry), depth + 1);
      } else {
        entry.text = value.IsSequence() ? list_text(value) : std::string(trimmed(text_of(value)));
        entry.is_list = value.IsSequence() && value.size() > 0;
        document_.push_back(std::move(entry));
      }
    }
  }

  static bool is_merge(const YAML::Node& key, const YAML::Node& value) {
    return value.IsMap() && key.IsScalar() && key.Scalar() == "<<";
  }

  std::string list_text(const YAML::Node& list) {
    std::vector<std::string> elements;
    for (const YAML::Node& element : list) elements.push_back(text_of(element));
    return fmt::to_string(fmt::join(elements, ","));
  }

  /// Scalars stay as they were written, so an unquoted `no` is not taken for a boolean.
  std::string text_of(const YAML::Node& node) {
    count(node.IsScalar() ? node.Scalar().size() : 0);
    if (node.IsScalar()) return node.Scalar();
    return node.size() == 0 ? "" : kNestedValues;
  }

  void count(std::size_t bytes) {
    bytes_ += bytes;
    if (++values_ > kMaxValues || bytes_ > kLargestFileKib << 10) fail_too_many_values(file_);
  }

  std::string file_;
  Document document_;
  std::size_t values_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace

Document parse_yaml(const ConfigText& source) {
  refuse_tight_colons(source);
  const YAML::Node root = load_one_document(source);
  if (root.IsNull()) fail("{} is empty; check the path", source.file);
  if (!root.IsMap()) {
    fail(
        "{} does not consist of `key: value` lines; a file in TOML needs a name that ends in .toml",
        source.file);
  }
  return Flattener(source.file).flatten(root);
}

}  // namespace muster::configuration

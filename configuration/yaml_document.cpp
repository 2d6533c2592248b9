#include <fmt/ranges.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <sstream>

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

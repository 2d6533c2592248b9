#include "launcher/config/toml_editor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

namespace muster::configuration {

TomlEditor::TomlEditor(const std::string& text, std::map<std::string, Span> spans)
    : spans_(std::move(spans)) {
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines_.push_back(line + "\n");
}

void TomlEditor::set(const std::string& name, const std::string& value, const std::string& help) {
  const std::string assignment = fmt::format("{} = {}\n", name, value);
  if (const auto found = spans_.find(name); found != spans_.end()) {
    const Span& span = found->second;
    std::string& last = lines_.at(span.last_line);
    if (span.first_line == span.last_line) {
      last.replace(span.begin, span.end - span.begin, value);
    } else {
      // There may be comments between the elements of a list.
      remove(name);
      last += assignment;
    }
    return;
  }
  const auto comment = std::ranges::find_if(
      lines_, [&](const std::string& line) { return line.starts_with("# " + name + " ="); });
  if (comment != lines_.end()) {
    *comment += assignment;
  } else {
    appended_ += "\n" + help + assignment;
  }
}

void TomlEditor::remove(const std::string& name) {
  const Span& span = spans_.at(name);
  for (std::size_t i = span.first_line; i <= span.last_line; ++i) {
    const std::string comment = "# " + lines_.at(i);
    const bool is_there = span.first_line == span.last_line && i > 0 && lines_[i - 1] == comment;
    lines_[i] = is_there ? "" : comment;
  }
}

std::string TomlEditor::text() const {
  return fmt::format("{}{}", fmt::join(lines_, ""), appended_);
}

}  // namespace muster::configuration

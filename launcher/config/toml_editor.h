#pragma once

#include <map>
#include <string>
#include <vector>

namespace muster::configuration {

/// Changes the values in the text of a TOML file, and keeps all else that its author wrote.
class TomlEditor {
 public:
  /// Where a value is. Lines and bytes count from 0.
  struct Span {
    std::size_t first_line = 0;
    std::size_t last_line = 0;
    /// In the first line.
    std::size_t begin = 0;
    /// In the last line.
    std::size_t end = 0;
  };

  /// `spans` goes by the names of settings.
  TomlEditor(const std::string& text, std::map<std::string, Span> spans);

  /// A new key goes under the comment that shows it, or else to the end, under the lines of `help`.
  void set(const std::string& name, const std::string& value, const std::string& help);
  /// Makes a comment of it.
  void remove(const std::string& name);
  std::string text() const;

 private:
  /// Each with its line end. What is added joins one of them, so that the spans stay true.
  std::vector<std::string> lines_;
  std::map<std::string, Span> spans_;
  std::string appended_;
};

}  // namespace muster::configuration

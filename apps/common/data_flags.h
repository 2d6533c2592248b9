#pragma once

#include <map>
#include <optional>
#include <string>

namespace muster::apps {

/// How a file of text is read.
struct DataFlags {
  /// Empty: by its name and its start.
  std::optional<std::string> format;
  /// Empty: UTF-8, or UTF-16 with its mark.
  std::optional<std::string> encoding;
  /// The file's name for a column, by the usual one.
  std::map<std::string, std::string> columns;
  /// Whether a prompt is the user's turn in a chat.
  bool is_chat = false;
};

}  // namespace muster::apps

#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

// Telling what a file is before it is read as something else.
namespace muster::hub {

struct DataKind {
  enum class Form : std::uint8_t {
    kTensors,
    kPlainText,
    /// What else the text helper reads, such as JSON Lines.
    kRecords,
    kOther
  };

  Form form = Form::kOther;
  /// Such as "JSON Lines".
  std::string name{};
  /// For the last form: what has to happen before it can be read.
  std::string preparation{};

  /// By its first bytes and its extension.
  static DataKind of(const std::filesystem::path& file);
};

/// Throws if it is a part of a model, or one in a format that no program here runs.
void refuse_other_model_formats(const std::filesystem::path& file);

}  // namespace muster::hub

#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

// Telling what a file is before it is read as something else.
namespace muster::hub {

struct DataKind {
  enum class Form : std::uint8_t { kTensors, kPlainText, kOther };

  Form form = Form::kOther;
  /// Such as "JSON Lines".
  std::string name;
  /// What has to happen before scripts/tokens can read it. Empty: nothing.
  std::string preparation;

  /// By its first bytes and its extension.
  static DataKind of(const std::filesystem::path& file);
};

/// Says what the file is, and gives the command that makes token ids of it, with `flags` in it.
std::string conversion_advice(const DataKind& kind, const std::filesystem::path& file,
                              const std::filesystem::path& model, std::string_view flags);

/// Whether scripts/tokens wrote it, and ended each row with the end-of-text token.
bool holds_ended_texts(const std::filesystem::path& file);

/// Throws if it is a part of a model, or one in a format that no program here runs.
void refuse_other_model_formats(const std::filesystem::path& file);

}  // namespace muster::hub

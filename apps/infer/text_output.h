#pragma once

#include <muster/models/generation.h>

#include "apps/common/text_helper.h"

namespace muster::infer {

/// Turns the rows' new tokens into text, on rank 0.
class TextOutput {
 public:
  TextOutput(apps::TextHelper& helper, std::filesystem::path model)
      : helper_(helper), model_(std::move(model)) {}

  /// Prints what it can. A row waits for those before it.
  void stream(std::int64_t row, std::int64_t token, bool is_last);
  /// The same for a row that has ended.
  void print(std::int64_t row, const models::TokenList& tokens);
  /// A line of JSON for each row. `prompts` is the helper's answer.
  void write(const std::filesystem::path& file, const nlohmann::json& prompts,
             const std::vector<models::TokenList>& rows);

 private:
  struct Row {
    models::TokenList tokens;
    bool has_ended = false;
  };

  std::string text_of(const models::TokenList& tokens, bool has_ended);
  void print_waiting();

  apps::TextHelper& helper_;
  std::filesystem::path model_;
  std::map<std::int64_t, Row> waiting_;
  std::int64_t row_ = 0;
  /// The bytes of that row's text that are out.
  std::size_t printed_ = 0;
};

}  // namespace muster::infer

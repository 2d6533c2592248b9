#include "apps/infer/text_output.h"

#include <unistd.h>

#include <fstream>
#include <iostream>

namespace muster::infer {

void TextOutput::stream(std::int64_t row, std::int64_t token, bool is_last) {
  waiting_[row].tokens.push_back(token);
  waiting_[row].has_ended = is_last;
  if (row == row_) print_waiting();
}

void TextOutput::print(std::int64_t row, const models::TokenList& tokens) {
  if (row < row_) return;
  waiting_[row] = {tokens, true};
  print_waiting();
}

void TextOutput::print_waiting() {
  for (auto row = waiting_.find(row_); row != waiting_.end(); row = waiting_.find(row_)) {
    const std::string text = text_of(row->second.tokens, row->second.has_ended);
    for (; printed_ < text.size(); ++printed_) {
      // A model's text must not steer a terminal.
      if (text[printed_] == '\x1b' && ::isatty(STDOUT_FILENO) == 1) {
        std::cout << "\\x1b";
      } else {
        std::cout << text[printed_];
      }
    }
    if (!(std::cout << (row->second.has_ended ? "\n" : "") << std::flush)) {
      throw std::system_error(errno, std::generic_category(), "cannot print the text");
    }
    if (!row->second.has_ended) return;
    waiting_.erase(row);
    ++row_;
    printed_ = 0;
  }
}

void TextOutput::write(const std::filesystem::path& file, const nlohmann::json& prompts,
                       const std::vector<models::TokenList>& rows) {
  std::string lines;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    lines +=
        nlohmann::json{{"prompt", prompts.at(i).at("prompt")}, {"text", text_of(rows[i], true)}}
            .dump() +
        "\n";
  }
  if (std::ofstream stream(file); !(stream << lines << std::flush)) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + file.string());
  }
}

std::string TextOutput::text_of(const models::TokenList& tokens, bool has_ended) {
  return helper_.ask(
      {{"do", has_ended ? "decode" : "settled_text"}, {"model", model_.string()}, {"ids", tokens}},
      "cannot decode the tokens");
}

}  // namespace muster::infer

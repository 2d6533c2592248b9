#include "launcher/cli/prompter.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/cli/display.h"

namespace muster::cli {
namespace {

constexpr std::size_t kLongestAnswer = 4096;

[[noreturn]] void fail_at_end_of_input() {
  std::cout << '\n';
  fail(
      "the input ended before the last question, so nothing was saved; muster config default "
      "asks none");
}

std::vector<std::string> menu_lines(const std::vector<Choice>& choices) {
  TextRows rows;
  for (const Choice& choice : choices) {
    rows.push_back({fmt::format("{} {}", rows.size() + 1, choice.word), choice.meaning});
  }
  return split(aligned(rows), '\n');
}

/// By its number in the menu, its word or an alias.
std::optional<std::size_t> choice_named(const std::vector<Choice>& choices,
                                        std::string_view answer) {
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (answer == fmt::to_string(i + 1)) return i;
  }
  try {
    return index_of_choice(choices, answer);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string not_on_the_list(const std::vector<Choice>& choices, std::string_view answer) {
  return fmt::format("'{}' is not on the list: give a word from it, or a number from 1 to {}",
                     answer, choices.size());
}

std::size_t choice_meant(const std::vector<Choice>& choices, const std::string& answer) {
  const std::optional<std::size_t> named = choice_named(choices, answer);
  if (!named) throw Error(not_on_the_list(choices, answer));
  return *named;
}

/// The choice so named, or else the first whose word starts so.
std::optional<std::size_t> choice_starting(const std::vector<Choice>& choices,
                                           std::string_view typed) {
  if (const auto named = choice_named(choices, typed)) return named;
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (lower_snake(choices[i].word).starts_with(lower_snake(typed))) return i;
  }
  return std::nullopt;
}

/// Removes the last character of UTF-8 text, which must have one.
void pop_character(std::string& text) {
  while (text.size() > 1 && (text.back() & 0xC0) == 0x80) text.pop_back();
  text.pop_back();
}

}  // namespace

Prompter::Prompter() {
  if (::isatty(STDIN_FILENO) == 1 && has_screen()) terminal_.emplace();
}

std::size_t Prompter::choose(const std::string& question, const std::vector<Choice>& choices,
                             std::size_t proposal) {
  if (terminal_) return choose_by_keys(question, choices, proposal);
  std::string listed = question;
  for (const std::string& line : menu_lines(choices)) listed += "\n    " + line;
  return choice_meant(choices,
                      ask(listed + "\n  Your choice", choices[proposal].word,
                          [&](const std::string& answer) { choice_meant(choices, answer); }));
}

std::size_t Prompter::choose_by_keys(const std::string& question,
                                     const std::vector<Choice>& choices, std::size_t selected) {
  const std::vector<std::string> lines = menu_lines(choices);
  terminal_->show_cursor(false);
  std::string typed;
  for (bool is_chosen = false; !is_chosen;) {
    std::size_t rows = 0;
    const auto draw = [&](const std::string& line, std::optional<Style> style) {
      std::cout << (style ? styled(*style, line) : line) << '\n';
      rows += (line.size() + terminal_->width() - 1) / terminal_->width();
    };
    const std::string answer(trimmed(typed));
    const std::optional<std::size_t> marked =
        answer.empty() ? selected : choice_starting(choices, answer);
    draw("? " + question + (typed.empty() ? "" : " " + typed), Style::kBold);
    for (std::size_t i = 0; i < lines.size(); ++i) {
      draw((i == marked ? "  > " : "    ") + lines[i],
           i == marked ? std::optional(Style::kCyan) : std::nullopt);
    }

    const Key key = terminal_->read_key();
    if (key.kind == Key::Kind::kEnd) fail_at_end_of_input();
    std::cout << fmt::format("\x1b[{}A\r\x1b[J", rows);
    if (key.kind == Key::Kind::kByte && typed.size() < kLongestAnswer) typed += key.byte;
    if (key.kind == Key::Kind::kErase && !typed.empty()) pop_character(typed);
    if (key.kind == Key::Kind::kEraseLine) typed.clear();
    if (key.kind == Key::Kind::kUp || key.kind == Key::Kind::kDown) {
      const std::size_t step = key.kind == Key::Kind::kUp ? lines.size() - 1 : 1;
      selected = (marked.value_or(selected) + step) % lines.size();
      typed.clear();
    } else if (key.kind == Key::Kind::kEnter) {
      if (!marked) {
        std::cout << styled(Style::kRed, "  " + not_on_the_list(choices, answer)) << '\n';
      }
      selected = marked.value_or(selected);
      is_chosen = marked.has_value();
      typed.clear();
    }
  }
  terminal_->show_cursor(true);
  std::cout << styled(Style::kBold, "? " + question) << ' '
            << styled(Style::kCyan, choices[selected].word) << '\n';
  return selected;
}

std::string Prompter::ask(const std::string& question, const std::string& proposal,
                          const std::function<void(const std::string&)>& check) {
  std::string answer;
  repeat_while_refused(
      [&] {
        std::cout << styled(Style::kBold, "? " + question)
                  << (proposal.empty() ? "" : styled(Style::kDim, " [" + printable(proposal) + "]"))
                  << ' ' << std::flush;
        const std::string line = terminal_ ? edit_line() : read_line();
        answer = trimmed(line).empty() ? proposal : std::string(trimmed(line));
      },
      [&] { check(answer); });
  return answer;
}

void Prompter::repeat_while_refused(const std::function<void()>& ask,
                                    const std::function<void()>& check) {
  // A program that gives the same wrong answer for ever must not keep us for ever.
  constexpr int kMaxTriesFromAPipe = 10;
  for (int tries = 1;; ++tries) {
    ask();
    try {
      check();
      return;
    } catch (const Error& error) {
      std::cout << styled(Style::kRed, "  " + printable(error.what())) << '\n';
    }
    if (tries == kMaxTriesFromAPipe && ::isatty(STDIN_FILENO) != 1) {
      fail("{} answers in a row were not valid, so nothing was saved", tries);
    }
  }
}

std::string Prompter::read_line() {
  std::string line;
  for (int byte = std::cin.get(); byte != '\n'; byte = std::cin.get()) {
    if (byte == EOF && line.empty()) fail_at_end_of_input();
    if (byte == EOF) break;
    if (line.size() == kLongestAnswer) {
      fail("an answer is longer than {} bytes, so nothing was saved", kLongestAnswer);
    }
    line += static_cast<char>(byte);
  }
  if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
  if (::isatty(STDIN_FILENO) != 1) std::cout << printable(trimmed(line)) << '\n';
  return line;
}

std::string Prompter::edit_line() {
  std::string line;
  const auto erase_character = [&] {
    pop_character(line);
    std::cout << "\b \b";
  };
  for (Key key = terminal_->read_key(); key.kind != Key::Kind::kEnter;
       key = terminal_->read_key()) {
    if (key.kind == Key::Kind::kEnd) fail_at_end_of_input();
    if (key.kind == Key::Kind::kErase && !line.empty()) erase_character();
    while (key.kind == Key::Kind::kEraseLine && !line.empty()) erase_character();
    if (key.kind == Key::Kind::kByte && line.size() < kLongestAnswer) {
      line += key.byte;
      std::cout << key.byte;
    }
  }
  std::cout << '\n';
  return line;
}

}  // namespace muster::cli

#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/settings.h"

namespace muster {

/// One of the values that a setting can take.
struct Choice {
  std::string word;
  /// One line, for a menu.
  std::string meaning;
  /// Other spellings that are read as `word`.
  std::vector<std::string> aliases;
};

/// How the text of a value maps to a field of `Settings` and back.
struct Codec {
  enum class Type : std::uint8_t { kBoolean, kInteger, kReal, kWord, kText, kPath, kList };

  Type type = Type::kText;
  /// How help shows the value. Empty for a switch, which takes none on the command line.
  std::string value_name;
  /// Throws an `Error` that says what it expected.
  std::function<void(Settings&, std::string_view)> parse;
  /// The inverse of `parse`.
  std::function<std::string(const Settings&)> print;
  /// All values, where they can be listed.
  std::vector<Choice> choices;
};

/// Goes by words and aliases, in any case. Throws what it expected.
std::size_t index_of_choice(const std::vector<Choice>& choices, std::string_view text);

namespace codec {

Codec integer(int Settings::* field, std::string value_name, int lowest, int highest);
Codec optional_integer(std::optional<int> Settings::* field, int lowest, int highest);
/// The same, and empty text takes it back.
Codec clearable_integer(std::optional<int> Settings::* field, int lowest, int highest);
/// A count, or `MIN:MAX`.
Codec machine_count();
Codec optional_count(std::optional<std::int64_t> Settings::* field);
Codec real(double Settings::* field, std::string value_name, double lowest, double highest);
Codec text(std::string Settings::* field, std::string value_name);
Codec path(std::string Settings::* field, std::string value_name);
Codec pattern(std::string Settings::* field);
Codec names(std::vector<std::string> Settings::* field);
Codec gpus(std::vector<std::string> Settings::* field);
/// `no` and `yes` say what each means, if the wizard offers it.
Codec boolean(bool Settings::* field, std::string no = "", std::string yes = "");
Codec on_switch(bool Settings::* field, std::string no = "", std::string yes = "");

/// `choices` are in the order of the enumerators.
template <typename Enum>
Codec one_of(Enum Settings::* field, const std::vector<Choice>& choices) {
  std::string words;
  for (const Choice& choice : choices) words += (words.empty() ? "" : "|") + choice.word;
  return {Codec::Type::kWord, words,
          [=](Settings& s, std::string_view given) {
            s.*field = static_cast<Enum>(index_of_choice(choices, given));
          },
          [=](const Settings& s) { return choices.at(static_cast<std::size_t>(s.*field)).word; },
          choices};
}

}  // namespace codec
}  // namespace muster

#include "base/codec.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <regex>

#include "base/fail.h"
#include "base/text.h"

namespace muster {

std::size_t index_of_choice(const std::vector<Choice>& choices, std::string_view text) {
  const auto is_meant = [&](const std::string& word) {
    return lower_snake(word) == lower_snake(text);
  };
  std::vector<std::string> words;
  for (const Choice& choice : choices) {
    if (is_meant(choice.word) || std::ranges::any_of(choice.aliases, is_meant)) return words.size();
    words.push_back(choice.word);
  }
  fail("this version supports {}", fmt::join(words, ", "));
}

namespace codec {
namespace {

using enum Codec::Type;

template <typename Field, typename Number>
Codec number(Field Settings::* field, std::string value_name, Number lowest, Number highest) {
  return {
      std::is_integral_v<Number> ? kInteger : kReal, std::move(value_name),
      [=](Settings& s, std::string_view given) { s.*field = parse_number(given, lowest, highest); },
      [=](const Settings& s) {
        const std::optional<Number> value = s.*field;
        return value ? fmt::to_string(*value) : "";
      }};
}

}  // namespace

Codec integer(int Settings::* field, std::string value_name, int lowest, int highest) {
  return number(field, std::move(value_name), lowest, highest);
}

Codec optional_integer(std::optional<int> Settings::* field, int lowest, int highest) {
  return number(field, "N", lowest, highest);
}

Codec clearable_integer(std::optional<int> Settings::* field, int lowest, int highest) {
  Codec codec = optional_integer(field, lowest, highest);
  codec.parse = [field, parse = codec.parse](Settings& s, std::string_view given) {
    given.empty() ? (s.*field).reset() : parse(s, given);
  };
  return codec;
}

Codec machine_count() {
  const auto parse = [](Settings& s, std::string_view given) {
    const std::size_t colon = given.find(':');
    s.min_machines.reset();
    if (colon != std::string_view::npos) {
      s.min_machines = parse_number(trimmed(given.substr(0, colon)), 1, kMaxProcesses);
      given = trimmed(given.substr(colon + 1));
    } else if (given.find_first_of("-.,", 1) != std::string_view::npos) {
      fail("expected a whole number, or MIN:MAX for an elastic job");
    }
    s.num_machines = parse_number(given, 1, kMaxProcesses);
    if (s.min_machines > s.num_machines) fail("expected MIN:MAX, with the smaller first");
  };
  const auto print = [](const Settings& s) {
    return (s.min_machines ? fmt::format("{}:", *s.min_machines) : "") +
           (s.num_machines ? fmt::to_string(*s.num_machines) : "");
  };
  return {kInteger, "N", parse, print};
}

Codec optional_count(std::optional<std::int64_t> Settings::* field) {
  return number(field, "N", std::int64_t{0}, std::numeric_limits<std::int64_t>::max());
}

Codec real(double Settings::* field, std::string value_name, double lowest, double highest) {
  return number(field, std::move(value_name), lowest, highest);
}

Codec text(std::string Settings::* field, std::string value_name) {
  return {kText, std::move(value_name),
          [=](Settings& s, std::string_view given) { s.*field = given; },
          [=](const Settings& s) { return s.*field; }};
}

Codec path(std::string Settings::* field, std::string value_name) {
  return {kPath, std::move(value_name),
          [=](Settings& s, std::string_view given) { s.*field = with_home(given); },
          [=](const Settings& s) { return s.*field; }};
}

Codec pattern(std::string Settings::* field) {
  Codec codec = text(field, "REGEX");
  codec.parse = [=](Settings& s, std::string_view given) {
    // std::regex recurses once for each character.
    constexpr std::size_t kLongest = 2000;
    if (given.size() > kLongest) fail("expected at most {} characters", kLongest);
    try {
      std::regex().assign(given.begin(), given.end());
    } catch (const std::regex_error& error) {
      fail("expected a regular expression in ECMAScript's syntax ({})", error.what());
    }
    s.*field = given;
  };
  return codec;
}

Codec names(std::vector<std::string> Settings::* field) {
  return {kList, "NAME,...",
          [=](Settings& s, std::string_view given) { s.*field = split(given, ','); },
          [=](const Settings& s) { return fmt::to_string(fmt::join(s.*field, ",")); }};
}

Codec gpus(std::vector<std::string> Settings::* field) {
  Codec codec = names(field);
  codec.value_name = "ID,...";
  codec.parse = [=](Settings& s, std::string_view given) {
    // Accelerate's wizard shows its default as [all], and keeps the brackets of those who copy it.
    if (given.starts_with('[') && given.ends_with(']')) given = given.substr(1, given.size() - 2);
    const std::vector<std::string> ids = split(lower_snake(given) == "all" ? "" : given, ',');
    for (const std::string& id : ids) {
      const bool is_valid = id.find_first_not_of("0123456789") == std::string::npos ||
                            id.starts_with("GPU-") || id.starts_with("MIG-");
      if (!is_valid || ids.size() > 1024 || std::ranges::count(ids, id) > 1) {
        fail("expected all, or different numbers or UUIDs with commas between, as in 0,2");
      }
    }
    s.*field = ids;
  };
  return codec;
}

Codec boolean(bool Settings::* field, std::string no, std::string yes) {
  return {kBoolean,
          "true|false",
          [=](Settings& s, std::string_view given) {
            const std::optional<bool> value = as_boolean(given);
            if (!value) fail("expected true or false");
            s.*field = *value;
          },
          [=](const Settings& s) { return fmt::to_string(s.*field); },
          {{"no", std::move(no), {"false", "n"}}, {"yes", std::move(yes), {"true", "y"}}}};
}

Codec on_switch(bool Settings::* field, std::string no, std::string yes) {
  Codec codec = boolean(field, std::move(no), std::move(yes));
  codec.value_name.clear();
  return codec;
}

}  // namespace codec
}  // namespace muster

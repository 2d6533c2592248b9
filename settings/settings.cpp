#include "settings/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <utility>

#include "settings/fail.h"

namespace muster {
namespace {

constexpr int kMostProcesses = 1024;
constexpr double kLongestSeconds = 1e8;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const auto first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string upper_snake(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    c = c == '-' ? '_' : static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  }
  return result;
}

template <typename Number>
Number parse_number(std::string_view text, Number lowest, Number highest) {
  Number value{};
  const char* last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value);
  const bool in_range = value >= lowest && value <= highest;
  if (error != std::errc{} || end != last || !in_range) {
    fail("expected a {}number from {} to {}", std::is_integral_v<Number> ? "whole " : "", lowest,
         highest);
  }
  return value;
}

bool parse_boolean(std::string_view text) {
  const std::string word = upper_snake(text);
  for (const char* yes : {"Y", "YES", "T", "TRUE", "ON", "1"}) {
    if (word == yes) return true;
  }
  for (const char* no : {"N", "NO", "F", "FALSE", "OFF", "0"}) {
    if (word == no) return false;
  }
  fail("expected true or false");
}

/// How the text of a value maps to a field and back.
struct Codec {
  std::string value_name;
  std::function<void(Settings&, std::string_view)> parse;
  std::function<std::string(const Settings&)> print;
};

template <typename Number>
Codec number(Number Settings::* field, std::string value_name, Number lowest, Number highest) {
  return {
      std::move(value_name),
      [=](Settings& s, std::string_view text) { s.*field = parse_number(text, lowest, highest); },
      [=](const Settings& s) { return fmt::to_string(s.*field); }};
}

Codec optional_count(std::optional<std::int64_t> Settings::* field) {
  return {"N",
          [=](Settings& s, std::string_view text) {
            s.*field =
                parse_number<std::int64_t>(text, 0, std::numeric_limits<std::int64_t>::max());
          },
          [=](const Settings& s) {
            const auto& value = s.*field;
            return value ? fmt::to_string(*value) : "";
          }};
}

Codec boolean(bool Settings::* field, std::string value_name = "true|false") {
  return {std::move(value_name),
          [=](Settings& s, std::string_view text) { s.*field = parse_boolean(text); },
          [=](const Settings& s) { return fmt::to_string(s.*field); }};
}

Codec on_switch(bool Settings::* field) { return boolean(field, ""); }

/// `words` are in the order of the enumerators.
template <typename Enum>
Codec choice(Enum Settings::* field, const std::vector<std::string>& words) {
  return {fmt::to_string(fmt::join(words, "|")),
          [=](Settings& s, std::string_view text) {
            const auto found = std::ranges::find(words, upper_snake(text), upper_snake);
            if (found == words.end()) fail("this version supports {}", fmt::join(words, ", "));
            s.*field = static_cast<Enum>(found - words.begin());
          },
          [=](const Settings& s) { return words.at(static_cast<std::size_t>(s.*field)); }};
}

Codec name_list(std::vector<std::string> Settings::* field) {
  return {"NAME,...",
          [=](Settings& s, std::string_view text) {
            (s.*field).clear();
            while (!text.empty()) {
              const auto comma = std::min(text.find(','), text.size());
              const auto name = trimmed(text.substr(0, comma));
              if (!name.empty()) (s.*field).emplace_back(name);
              text.remove_prefix(std::min(comma + 1, text.size()));
            }
          },
          [=](const Settings& s) { return fmt::to_string(fmt::join(s.*field, ",")); }};
}

std::vector<Setting> make_table() {
  std::vector<Setting> table;
  std::string group;
  const auto add = [&](std::string name, Codec codec, std::string help) {
    table.push_back({std::move(name), group, std::move(help), std::move(codec.value_name),
                     std::move(codec.parse), std::move(codec.print)});
  };

  group = "Processes";
  add("num_processes", number(&Settings::num_processes, "N", 1, kMostProcesses),
      "How many ranks to start.");
  add("cpu", on_switch(&Settings::cpu), "Run on the CPU, even where there is a GPU.");
  add("num_cpu_threads_per_process", number(&Settings::num_cpu_threads_per_process, "N", 0, 65536),
      "Threads for each rank. 0: OMP_NUM_THREADS if it is set, else an equal share of the cores.");
  add("cpu_allocator_cache", boolean(&Settings::cpu_allocator_cache),
      "Reuse the memory of large freed tensors instead of returning it to the system.");
  add("grace_period", number(&Settings::grace_period_seconds, "SECONDS", 0.0, kLongestSeconds),
      "How long ranks have to end after Ctrl-C or SIGTERM before they are killed.");

  group = "Communication";
  add("backend", choice(&Settings::backend, {"auto", "shm"}), "How ranks exchange data.");
  add("main_process_port", number(&Settings::main_process_port, "PORT", 0, 65535),
      "The loopback port on which the ranks meet. 0: any free one.");
  add("timeout", number(&Settings::timeout_seconds, "SECONDS", 0.001, kLongestSeconds),
      "How long a rank waits for the others before it gives up.");
  add("ddp_bucket_cap_mb", number(&Settings::ddp_bucket_cap_mib, "MIB", 0.0, 1e6),
      "How much gradient DDP reduces at a time.");

  group = "FSDP";
  add("use_fsdp", on_switch(&Settings::use_fsdp),
      "Shard parameters, gradients and optimizer state. Without it, several ranks use DDP.");
  add("fsdp_sharding_strategy", choice(&Settings::fsdp_sharding, {"FULL_SHARD"}),
      "What is sharded.");
  add("fsdp_auto_wrap_policy",
      choice(&Settings::fsdp_wrap_policy,
             {"AUTO", "TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"}),
      "How the model is cut into units. AUTO follows the next two settings if one is given, and "
      "else finds the repeated blocks.");
  add("fsdp_transformer_layer_cls_to_wrap", name_list(&Settings::fsdp_wrap_classes),
      "Each module of these classes is a unit.");
  add("fsdp_min_num_params", optional_count(&Settings::fsdp_min_num_params),
      "Each module with this many parameters outside smaller units is a unit. Under "
      "SIZE_BASED_WRAP the default is 100000000.");
  return table;
}

}  // namespace

std::string Setting::flag() const {
  std::string dashed = "--" + name;
  std::ranges::replace(dashed, '_', '-');
  return dashed;
}

std::string Setting::variable() const { return "MUSTER_" + upper_snake(name); }

void Setting::assign(Settings& settings, std::string_view text, std::string_view source) const {
  try {
    parse(settings, trimmed(text));
  } catch (const Error& error) {
    fail("{} is '{}': {}", source, text, error.what());
  }
}

const std::vector<Setting>& setting_table() {
  static const std::vector<Setting> table = make_table();
  return table;
}

Settings settings_from_environment() {
  Settings settings;
  for (const Setting& setting : setting_table()) {
    if (const auto text = environment_variable(setting.variable())) {
      setting.assign(settings, *text, setting.variable());
    }
  }
  return settings;
}

void check_consistent(const Settings& settings) {
  const Settings defaults;
  for (const Setting& setting : setting_table()) {
    if (!settings.use_fsdp && setting.name.starts_with("fsdp_") &&
        setting.print(settings) != setting.print(defaults)) {
      fail("{} has no effect without --use-fsdp; add that, or leave this out", setting.flag());
    }
  }
  const WrapPolicy policy = settings.fsdp_wrap_policy;
  if (!settings.fsdp_wrap_classes.empty() &&
      (policy == WrapPolicy::kBySize || policy == WrapPolicy::kNone)) {
    fail(
        "--fsdp-transformer-layer-cls-to-wrap has no effect under this --fsdp-auto-wrap-policy; "
        "use TRANSFORMER_BASED_WRAP, or leave one of them out");
  }
  if (settings.fsdp_min_num_params && policy == WrapPolicy::kNone) {
    fail("--fsdp-min-num-params has no effect under NO_WRAP; leave one of them out");
  }
}

std::optional<std::string> environment_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> integer_variable(const std::string& name, int lowest, int highest) {
  const auto text = environment_variable(name);
  if (!text) return std::nullopt;
  try {
    return parse_number(trimmed(*text), lowest, highest);
  } catch (const Error& error) {
    fail("{} is '{}': {}", name, *text, error.what());
  }
}

}  // namespace muster

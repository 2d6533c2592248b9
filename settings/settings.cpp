#include "settings/settings.h"

#include <cstdlib>

#include "settings/conflict.h"
#include "settings/fail.h"
#include "settings/table.h"
#include "settings/text.h"

namespace muster {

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
  if (const auto conflict = first_conflict(settings)) {
    fail("{}; {}", conflict->describe(flag_for(conflict->setting), flag_for(conflict->other)),
         conflict->remedy);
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

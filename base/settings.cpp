#include "base/settings.h"

#include "base/conflict.h"
#include "base/fail.h"
#include "base/table.h"
#include "base/text.h"

namespace muster {

Settings settings_from_environment() {
  Settings settings;
  for (const Setting& setting : setting_table()) setting.assign_from_environment(settings);
  return settings;
}

void check_consistent(const Settings& settings) {
  if (const auto conflict = first_conflict(settings)) {
    fail("{}; {}", conflict->describe(flag_for(conflict->setting), flag_for(conflict->other)),
         conflict->remedy);
  }
}

}  // namespace muster

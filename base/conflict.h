#pragma once

#include <optional>
#include <string>

#include "base/settings.h"

namespace muster {

/// Two settings whose values do not go together.
struct Conflict {
  std::string setting;
  std::string other;
  /// With `{0}` and `{1}` where the two are named.
  std::string problem;
  std::string remedy;
  /// Whether `setting` merely has no effect, given `other`.
  bool is_idle = true;

  std::string describe(const std::string& setting_as, const std::string& other_as) const;
};

std::optional<Conflict> first_conflict(const Settings& settings);

}  // namespace muster

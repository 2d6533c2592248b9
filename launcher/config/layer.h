#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/table.h"

namespace muster::configuration {

/// In rising precedence.
enum class Level : std::uint8_t { kDefault, kFile, kEnvironment, kFlag };

/// Where something was said.
struct Origin {
  Level level = Level::kDefault;
  /// The key, the variable or the flag.
  std::string name;
  std::string file;
  int line = 0;

  /// As in `--cpu` and `use_cpu (config.yaml, line 3)`.
  std::string describe() const;
};

/// The value of a setting, not yet parsed: one that is overridden need not be valid.
struct Given {
  std::string text;
  Origin origin;
  /// Whether it is dropped with a notice, rather than refused, where it would have no effect.
  bool may_be_idle = false;
};

/// By the name of the setting.
using Layer = std::map<std::string, Given>;
/// What the user should be told, though it stops nothing.
using Warnings = std::vector<std::string>;

Layer environment_layer();
/// `upper`, and what only `lower` has.
Layer laid_over(Layer upper, Layer lower);
/// The defaults, overridden by the layer. Throws if a value is not valid.
Settings settings_of(const Layer& layer);
/// The same for the named settings alone.
Settings settings_of(const Layer& layer, const std::vector<std::string>& names);

}  // namespace muster::configuration

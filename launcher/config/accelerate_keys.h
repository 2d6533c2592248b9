#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace muster::configuration {

/// A key or a flag of Accelerate's that is not the name of one of Muster's settings.
struct AccelerateKey {
  enum class Form : std::uint8_t { kKey, kFlag, kSwitch };

  std::string name;
  /// Where it belongs in a file. Empty: at the top.
  std::string section;
  /// How the command line takes it. `kKey`: not at all.
  Form form = Form::kKey;
  /// If nothing translates it: the values, apart from false, that ask for nothing. `*`: any.
  std::vector<std::string> quiet;
  /// If not empty, any other value is refused with this. Else it gets a notice.
  std::string refusal;

  bool asks_for_nothing(std::string_view text) const;
};

const std::vector<AccelerateKey>& accelerate_keys();
/// Null if there is none of that name.
const AccelerateKey* find_accelerate_key(std::string_view name);
/// Whether the setting or key of that name decides what is computed, and not just how fast.
bool changes_result(std::string_view name);

}  // namespace muster::configuration

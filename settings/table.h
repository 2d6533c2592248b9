#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "settings/settings.h"

namespace muster {

/// The one definition of a setting. Its flag and its variable are derived from `name`.
struct Setting {
  std::string name;
  std::string group;
  std::string help;
  /// How help shows the value. Empty for a switch, which takes none on the command line.
  std::string value_name;
  /// Throws an `Error` that says what it expected.
  std::function<void(Settings&, std::string_view)> parse;
  /// The inverse of `parse`.
  std::function<std::string(const Settings&)> print;

  /// Whether the machines of one job may differ in it.
  bool is_per_machine = false;

  std::string flag() const;
  std::string variable() const;
  /// Parses `text`. An error names `source`, where the text came from.
  void assign(Settings& settings, std::string_view text, std::string_view source) const;
};

const std::vector<Setting>& setting_table();

/// Each setting's name and text, and back.
using SettingTexts = std::map<std::string, std::string>;
SettingTexts print_settings(const Settings& settings);
Settings parse_settings(const SettingTexts& texts);

}  // namespace muster

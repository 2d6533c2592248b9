#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/codec.h"

namespace muster {

/// The one definition of a setting. Its flag, its variable and its key in a config file are derived
/// from `name`.
struct Setting {
  std::string name;
  std::string group;
  std::string help;
  Codec codec;
  /// What the wizard asks. Empty: it does not offer this setting.
  std::string question;
  /// Whether the machines of one job may differ in it.
  bool is_per_machine = false;

  std::string flag() const;
  std::string variable() const;
  /// Parses `text`. An error names `source`, where the text came from.
  void assign(Settings& settings, std::string_view text, std::string_view source) const;
  /// Takes the value of its variable, if that is set.
  void assign_from_environment(Settings& settings) const;
  std::string print(const Settings& settings) const { return codec.print(settings); }
  bool is_default(const Settings& settings) const { return print(settings) == print({}); }
};

const std::vector<Setting>& setting_table();
/// Null if there is none of that name.
const Setting* find_setting(std::string_view name);
/// For a name that is known to be in the table.
const Setting& setting_named(std::string_view name);

/// Each setting's name and text, and back.
using SettingTexts = std::map<std::string, std::string>;
SettingTexts print_settings(const Settings& settings);
Settings parse_settings(const SettingTexts& texts);

}  // namespace muster

#include <CLI/CLI.hpp>
#include <iostream>
#include <map>

#include "apps/flags.h"
#include "launcher/job.h"
#include "launcher/mpirun.h"
#include "settings/fail.h"
#include "settings/table.h"

namespace {

using muster::Setting;
using muster::Settings;

constexpr int kUsageError = 2;

/// Removes the program and its arguments from `arguments` and returns them. No parser sees them,
/// so they reach the ranks exactly as they were typed.
std::vector<std::string> take_command(std::vector<std::string>& arguments) {
  if (arguments.empty() || arguments.front() != "launch") return {};
  auto next = arguments.begin() + 1;
  while (next != arguments.end() && next->starts_with('-') && *next != "--") {
    const std::string flag = muster::apps::with_dashes(*next++);
    const auto& table = muster::setting_table();
    const auto setting = std::ranges::find(table, flag, &Setting::flag);
    if (setting == table.end() || next == arguments.end()) continue;
    if (!setting->value_name.empty()) {
      ++next;
    } else if ((*next == "true" || *next == "false") && next + 1 != arguments.end()) {
      // Other flags take these words, so they are meant as a value and not as the program.
      *std::prev(next) += "=" + *next;
      next = arguments.erase(next);
    }
  }
  const bool has_separator = next != arguments.end() && *next == "--";
  std::vector<std::string> command(has_separator ? next + 1 : next, arguments.end());
  arguments.erase(next, arguments.end());
  return command;
}

void add_setting_flags(CLI::App& app, std::map<const Setting*, std::string>& given) {
  for (const Setting& setting : muster::setting_table()) {
    CLI::Option* option = nullptr;
    if (setting.value_name.empty()) {
      option = app.add_flag_function(
          setting.flag(),
          [&](std::int64_t count) { given[&setting] = count > 0 ? "true" : "false"; },
          setting.help);
    } else {
      option = app.add_option_function<std::string>(
          setting.flag(), [&](const std::string& text) { given[&setting] = text; }, setting.help);
      option->type_name(setting.value_name)->default_str(setting.print({}))->take_last();
    }
    option->group(setting.group);
  }
}

int run(std::vector<std::string> arguments) {
  if (arguments.size() == 4 && arguments.front() == muster::launcher::kAgentCommand) {
    return muster::launcher::run_agent(arguments[1], std::stoi(arguments[2]), arguments[3]);
  }
  CLI::App app("Starts and supervises LibTorch programs on several ranks.", "muster");
  app.set_version_flag("--version", "muster " MUSTER_VERSION);
  app.require_subcommand(1);
  CLI::App* launch =
      app.add_subcommand("launch", "Start ranks: muster launch [flags] PROGRAM [arguments]");
  launch->footer("Example: muster launch --num-processes 4 --use-fsdp ./train --epochs 3");
  std::map<const Setting*, std::string> given;
  add_setting_flags(*launch, given);

  const std::vector<std::string> command = take_command(arguments);
  try {
    app.parse(muster::apps::for_parser(arguments));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }

  Settings settings = muster::settings_from_environment();
  for (const auto& [setting, text] : given) setting->assign(settings, text, setting->flag());
  muster::check_consistent(settings);
  if (command.empty()) {
    muster::fail("no program to start: muster launch [flags] PROGRAM [arguments]");
  }
  return muster::launcher::run_job(settings, command);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "muster: " << error.what() << '\n';
    return kUsageError;
  }
}

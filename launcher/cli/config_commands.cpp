#include "launcher/cli/config_commands.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/cli/display.h"
#include "launcher/cli/wizard.h"
#include "launcher/config/accelerate.h"
#include "launcher/config/toml_file.h"
#include "launcher/plan/plan.h"

namespace muster::cli {
namespace {

namespace fs = std::filesystem;
using configuration::Layer;
using configuration::Resolution;
using nlohmann::ordered_json;

Resolution with_warnings_shown(Resolution resolution) {
  for (const std::string& warning : resolution.warnings) tell(warning);
  return resolution;
}

fs::path file_to_write(const Request& request) {
  const std::optional<fs::path> file = configuration::chosen_file(request.config_file);
  if (!file) fail("there is no file to save to; name one with --config-file");
  configuration::check_toml_name(*file);
  return *file;
}

fs::path new_file(const Request& request) {
  fs::path file = file_to_write(request);
  std::error_code ignored;
  if (!request.force && fs::exists(file, ignored)) {
    fail("{} exists already; --force replaces it, and --config-file names another", file.string());
  }
  return file;
}

void save(const Request& request, const fs::path& file, const Layer& layer) {
  if (const auto copy = configuration::write_toml(file, layer)) {
    tell("the old file is not valid, so nothing of it could stay; it is now " + copy->string());
  }
  const std::string flag = request.config_file ? " --config-file " + shell_word(file.string()) : "";
  std::cout << fmt::format("{} {}\nTry it with: muster test{}\n", styled(Style::kGreen, "Saved"),
                           printable(file.string()), printable(flag));
}

ordered_json json_value(const Setting& setting, const Settings& settings) {
  std::string text = setting.print(settings);
  switch (setting.codec.type) {
    case Codec::Type::kBoolean:
    case Codec::Type::kInteger:
    case Codec::Type::kReal:
      if (text.find(':') != std::string::npos) return text;
      return text.empty() ? ordered_json() : ordered_json::parse(text);
    case Codec::Type::kList:
      return split(text, ',');
    default:
      return text;
  }
}

/// With the counts that a launch would fill in. They stay open if it would not get so far.
Settings with_counts(Settings settings) {
  if (!settings.num_processes || !settings.num_machines) {
    try {
      const launcher::Plan plan = launcher::make_plan(settings, {});
      settings.num_processes = plan.settings.num_processes;
      settings.num_machines = plan.machines();
      settings.machine_rank = plan.machine();
    } catch (const Error& error) {
      tell(fmt::format("the ranks cannot be counted yet: {}", error.what()));
    }
  }
  settings.num_machines = settings.num_machines.value_or(1);
  settings.machine_rank = settings.machine_rank.value_or(0);
  return settings;
}

std::string strategy_name(const Settings& given, const Settings& counted) {
  if (given.use_fsdp) return "fsdp";
  const bool is_for_all_gpus = !given.num_processes && given.backend == Backend::kNccl;
  return counted.num_processes != 1 || counted.num_machines > 1 || is_for_all_gpus ? "ddp"
                                                                                   : "single";
}

ordered_json json_of(const Resolution& resolution, const std::optional<fs::path>& file) {
  const Settings settings = with_counts(resolution.settings);
  const std::string sharding = setting_named("fsdp_sharding_strategy").print(settings);
  ordered_json object = {{"config_file", file ? ordered_json(file->string()) : ordered_json()},
                         {"strategy", strategy_name(resolution.settings, settings)},
                         {"sharding", settings.use_fsdp ? lower_snake(sharding) : "no_shard"},
                         {"offload_params", settings.fsdp_offload_params},
                         {"wrap_classes", settings.fsdp_wrap_classes}};
  for (const Setting& setting : setting_table()) {
    object[setting.name] = json_value(setting, settings);
  }
  for (const auto& row : setting_rows(resolution, true)) object["sources"][row[0]] = row[2];
  return object;
}

}  // namespace

int planned_ranks(const Settings& settings) { return launcher::make_plan(settings, {}).ranks(); }

Resolution resolve_request(const Request& request, const std::optional<fs::path>& file) {
  return with_warnings_shown(configuration::resolve(
      {file, configuration::environment_layer(), request.flags, planned_ranks}));
}

void config_by_wizard(const Request& request) {
  const fs::path file = file_to_write(request);
  if (const std::optional<Layer> answers = run_wizard(launcher::detect_hardware(), file)) {
    save(request, file, *answers);
  } else {
    std::cout << "Nothing was saved.\n";
  }
}

void config_by_default(const Request& request) {
  const fs::path file = new_file(request);
  configuration::Warnings warnings;
  const auto [flags, batch_sizes] = configuration::translate({.flags = request.flags}, warnings);
  Layer proposed = propose_settings(launcher::detect_hardware());
  for (const char* name : {"cpu", "backend", "gpu_ids", "num_machines", "mpirun_hostfile"}) {
    // The proposal was made for other hardware than these ask for.
    const bool differs = flags.contains(name) &&
                         (!proposed.contains(name) || proposed[name].text != flags.at(name).text);
    if (differs) proposed.erase("num_processes");
  }
  const Resolution result = with_warnings_shown(configuration::settle(
      {configuration::laid_over(flags, proposed), batch_sizes}, std::move(warnings)));
  save(request, file, result.given);
}

void config_by_import(const Request& request) {
  const fs::path source =
      request.input.empty() ? configuration::accelerates_own_file() : fs::path(request.input);
  const fs::path file = new_file(request);
  tell("reading " + source.string());
  save(request, file,
       with_warnings_shown(configuration::resolve({source, {}, request.flags})).given);
}

void show_config(const Request& request) {
  const std::optional<fs::path> file = configuration::file_to_read(request.config_file);
  const Resolution resolution = resolve_request(request, file);
  if (request.json) {
    std::cout
        << json_of(resolution, file).dump(2, ' ', false, ordered_json::error_handler_t::replace)
        << '\n';
    return;
  }
  std::cout << (file ? "Config file: " + printable(file->string()) : "No config file") << "\n\n"
            << aligned(setting_rows(resolution, true));
}

}  // namespace muster::cli

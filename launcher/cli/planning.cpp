#include "launcher/cli/planning.h"

#include <fmt/ranges.h>

#include <iostream>

#include "base/fail.h"
#include "base/file.h"
#include "base/planned_settings.h"
#include "launcher/cli/config_commands.h"
#include "launcher/cli/display.h"
#include "launcher/cli/inspector.h"
#include "launcher/cli/wizard.h"

namespace muster::cli {
namespace {

using nlohmann::ordered_json;

/// Of a machine whose GPUs are not to be seen from here.
constexpr int kUsualGpus = 8;

std::uint64_t size_in(const char* flag, const std::string& text, std::uint64_t otherwise) {
  try {
    const std::uint64_t bytes = text.empty() ? otherwise : parse_size(text);
    if (bytes == 0 && !text.empty()) fail("it must be more than that");
    return bytes;
  } catch (const Error& error) {
    fail("{} is '{}': {}", flag, text, error.what());
  }
}

/// The settings that stay.
SettingTexts kept_settings(const configuration::Layer& given, const PlanRequest& plan) {
  const Settings settings = configuration::settings_of(given);
  SettingTexts kept;
  for (const auto& [name, value] : given) {
    // The accumulation steps of a file are part of its step's size, unless another is given.
    const bool is_chosen =
        name == "gradient_accumulation_steps"
            ? plan.global_batch_size.has_value()
            : is_planned(name) || name.starts_with("pp_") || name == "fsdp_shard_size";
    if (plan.only_predicts || !is_chosen || value.origin.level != configuration::Level::kFile) {
      kept[name] = setting_named(name).print(settings);
    }
  }
  return kept;
}

ordered_json request_for(const PlanRequest& plan, const configuration::Layer& given,
                         const launcher::Hardware& hardware) {
  const Settings settings = configuration::settings_of(given);
  if (plan.on_gpus && !settings.may_use_gpus()) {
    fail("--gpus was given, but the settings ask for CPUs; add --cpu false");
  }
  const bool has_gpus = settings.may_use_gpus() && !hardware.gpus.empty();
  const bool on_gpus = has_gpus || plan.on_gpus || settings.backend == Backend::kNccl;
  const auto gpus =
      static_cast<int>(settings.gpu_ids.empty() ? hardware.gpus.size() : settings.gpu_ids.size());
  SettingTexts kept = kept_settings(given, plan);
  int machines = settings.num_machines.value_or(1);
  const int ranks = settings.num_processes
                        ? *settings.num_processes * (settings.is_elastic() ? machines : 1)
                        : machines * (on_gpus ? std::max(gpus, 1) : ranks_for_cpus(hardware));
  if (const int each = has_gpus ? gpus : kUsualGpus;
      on_gpus && !settings.num_machines && ranks % each == 0) {
    machines = ranks / each;
  }
  kept["num_processes"] = std::to_string(ranks);
  if (machines > 1) kept["num_machines"] = std::to_string(machines);
  for (const char* name : {"rdzv_dir", "heartbeat_timeout"}) kept.erase(name);

  const std::uint64_t ram = hardware.available_bytes / std::max(ranks / machines, 1);
  std::uint64_t own = on_gpus ? 0 : ram;
  if (has_gpus) {
    own = std::ranges::min(hardware.gpus, {}, &launcher::Gpu::memory_bytes).memory_bytes;
  }
  own = size_in("--max-memory", plan.max_memory, plan.only_predicts ? 0 : own);
  if (own == 0 && !plan.only_predicts) {
    fail("the GPUs' memory is not known here; give --max-memory, as in 80GiB");
  }
  std::string folder =
      plan.offload_folder.empty() ? scratch_folder().string() : with_home(plan.offload_folder);
  if (folder == "none") folder.clear();
  ordered_json request = {
      {"settings", kept},
      {"on_gpus", on_gpus},
      {"max_memory", own},
      {"max_host_memory", size_in("--max-host-memory", plan.max_host_memory,
                                  plan.only_predicts ? 0 : (has_gpus ? ram : own))},
      {"offload_folder", folder},
      {"allow_bf16", plan.allow_bf16},
      {"allow_quantization", plan.allow_quantization},
      {"chooses", !plan.only_predicts}};
  for (const auto& [key, count] : {std::pair("seq_len", plan.seq_len),
                                   {"global_batch_size", plan.global_batch_size},
                                   {"batch_size", plan.batch_size}}) {
    if (count) request[key] = *count;
  }
  return request;
}

/// A launch finds the rest in the config file, whose values for what was chosen they override.
std::vector<std::string> launch_flags(const nlohmann::json& plan,
                                      const configuration::Layer& given) {
  const Settings before = configuration::settings_of(given);
  const SettingTexts chosen = plan.at("settings");
  std::vector<std::string> flags;
  for (const Setting& setting : setting_table()) {
    const bool is_count = setting.name == "num_processes" || setting.name == "num_machines";
    const bool is_from_file = given.contains(setting.name) &&
                              given.at(setting.name).origin.level == configuration::Level::kFile;
    const std::string text =
        chosen.contains(setting.name) ? chosen.at(setting.name) : setting.print({});
    const bool is_moot = setting.name.starts_with("fsdp_") && chosen.at("use_fsdp") == "false";
    const bool is_known =
        is_from_file && text == setting.print(before) && !is_planned(setting.name) && !is_count;
    const bool is_default = text == setting.print({}) && text == setting.print(before);
    if (is_moot || is_known || is_default ||
        (before.is_elastic() && (is_count || !chosen.contains(setting.name)))) {
      continue;
    }
    if (text.empty() || (setting.codec.value_name.empty() && text != "true")) {
      flags.push_back(setting.flag() + "=" + text);
      continue;
    }
    flags.push_back(setting.flag());
    if (!setting.codec.value_name.empty()) flags.push_back(text);
  }
  return flags;
}

std::string shell_line(const std::vector<std::string>& words) {
  std::vector<std::string> quoted(words.size());
  std::ranges::transform(words, quoted.begin(), shell_word);
  return printable(fmt::to_string(fmt::join(quoted, " ")));
}

}  // namespace

ordered_json find_plans(const Request& request, const configuration::Layer& given,
                        const launcher::Hardware& hardware) {
  const ordered_json asked = request_for(request.plan, given, hardware);
  std::vector<std::string> words = {"--plan-request", asked.dump(), "--model",
                                    with_home(request.input)};
  words.insert(words.end(), request.command.begin(), request.command.end());
  const nlohmann::json answer = ask_program("muster-train", words);

  ordered_json plans = ordered_json::array();
  for (const nlohmann::json& plan : answer.at("plans")) {
    std::vector<std::string> train = {"--batch-size", plan.at("batch_size").dump()};
    if (answer.at("reads_text") == true) {
      train.insert(train.end(), {"--seq-len", answer.at("seq_len").dump()});
    }
    if (plan.at("quantize").is_string()) {
      train.insert(train.end(), {"--quantize", plan.at("quantize")});
    }
    ordered_json& own = plans.emplace_back(
        ordered_json{{"flags", launch_flags(plan, given)}, {"train_flags", train}});
    for (const char* key : {"batch_size", "global_batch_size", "peak_bytes", "memory", "host_bytes",
                            "disk_bytes", "relative_time", "settings"}) {
      own[key] = plan.at(key);
    }
  }
  ordered_json found = plans.front();
  plans.erase(plans.begin());
  for (const char* key : {"model", "parameters", "seq_len"}) found[key] = answer.at(key);
  for (const char* key : {"on_gpus", "max_memory"}) found[key] = asked.at(key);
  found["next_best"] = plans;
  return found;
}

std::string describe_plans(const Request& request, const ordered_json& found) {
  const std::uint64_t budget = found.at("max_memory");
  const std::size_t ranks = std::stoul(found.at("settings").at("num_processes").get<std::string>());
  std::string text = fmt::format(
      "{}, {:.1f} million parameters, on {}{}:\n\n",
      printable(found.at("model").get<std::string>()), found.at("parameters").get<double>() / 1e6,
      counted(ranks, found.at("on_gpus") == true ? "GPU" : "CPU rank"),
      budget > 0 ? fmt::format(" with {}{}", size_text(budget), ranks > 1 ? " each" : "") : "");

  std::vector<std::string> train = {"muster-train", "--model", request.input};
  for (auto word = request.command.begin(); word != request.command.end(); ++word) {
    // The plan's --batch-size takes its place.
    if (!word->starts_with("--global-batch-size")) {
      train.push_back(*word);
    } else if (word->find('=') == std::string::npos && word + 1 != request.command.end()) {
      ++word;
    }
  }
  std::vector<std::string> launch = {"muster", "launch"};
  if (request.config_file) launch.insert(launch.end(), {"--config-file", *request.config_file});
  const bool has_data = std::ranges::any_of(train, [](const std::string& word) {
    return word == "--data" || word.starts_with("--data=");
  });
  text += fmt::format("  {} {} \\\n    {} {}{}\n\n", shell_line(launch),
                      shell_line(found.at("flags")), shell_line(train),
                      shell_line(found.at("train_flags")), has_data ? "" : " --data FILE");

  text +=
      fmt::format("A step has {}. The fullest rank peaks at {}:\n\n",
                  counted(found.at("global_batch_size"), "row"), size_text(found.at("peak_bytes")));
  TextRows rows;
  const auto add_row = [&](const char* label, const ordered_json& bytes) {
    if (bytes != 0) rows.push_back({label, size_text(bytes)});
  };
  for (const auto& [key, label] : {std::pair("weights", "Weights"),
                                   {"gradients", "Gradients"},
                                   {"optimizer", "Optimizer state"},
                                   {"activations", "Activations"},
                                   {"copies", "Copies of weights"},
                                   {"process", "The process and its allocator"}}) {
    add_row(label, found.at("memory").at(key));
  }
  add_row("Besides, in the host's memory", found.at("host_bytes"));
  add_row("Besides, on disk", found.at("disk_bytes"));
  text += aligned(rows, "<>");

  rows = {{"Time", "Peak", "Batch", "Flags"}};
  for (const ordered_json& plan : found.at("next_best")) {
    std::vector<std::string> flags = plan.at("flags");
    const std::vector<std::string> own = plan.at("train_flags");
    flags.insert(flags.end(), std::ranges::find(own, "--quantize"), own.end());
    rows.push_back({fmt::format("{:.2f}x", plan.at("relative_time").get<double>()),
                    size_text(plan.at("peak_bytes")), plan.at("batch_size").dump(),
                    shell_line(flags)});
  }
  if (rows.size() > 1) {
    text += "\nThe next best, with their estimated time for a row:\n\n" + aligned(rows, ">>>");
  }
  return text;
}

void show_plans(const Request& request) {
  const auto file = configuration::file_to_read(request.config_file);
  if (file) tell("using the config file " + file->string());
  const ordered_json found =
      find_plans(request, resolve_request(request, file).given, launcher::detect_hardware());
  std::cout << (request.json ? found.dump(2) + "\n" : describe_plans(request, found));
}

}  // namespace muster::cli

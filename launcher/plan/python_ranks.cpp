#include "launcher/plan/python_ranks.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>

#include "base/fail.h"
#include "base/table.h"
#include "base/text.h"
#include "launcher/platform/gpus.h"

namespace muster::launcher {
namespace {

/// Accelerate has no `AUTO`. Given no classes, it asks the model for those of its blocks.
WrapPolicy policy_for_accelerate(const Settings& settings) {
  if (settings.fsdp_wrap_policy != WrapPolicy::kAuto) return settings.fsdp_wrap_policy;
  return settings.fsdp_min_num_params && settings.fsdp_wrap_classes.empty() ? WrapPolicy::kBySize
                                                                            : WrapPolicy::kByClass;
}

Variables fsdp_variables(Settings settings) {
  settings.fsdp_wrap_policy = policy_for_accelerate(settings);
  if (!settings.fsdp_min_num_params) settings.fsdp_min_num_params = kDefaultUnitSize;
  const Variables names = {{"ACCELERATE_USE_FSDP", "use_fsdp"},
                           {"FSDP_ACTIVATION_CHECKPOINTING", "activation_checkpointing"},
                           {"FSDP_AUTO_WRAP_POLICY", "fsdp_auto_wrap_policy"},
                           {"FSDP_BACKWARD_PREFETCH", "fsdp_backward_prefetch"},
                           {"FSDP_FORWARD_PREFETCH", "fsdp_forward_prefetch"},
                           {"FSDP_IGNORED_MODULES", "fsdp_ignored_modules"},
                           {"FSDP_MIN_NUM_PARAMS", "fsdp_min_num_params"},
                           {"FSDP_OFFLOAD_PARAMS", "fsdp_offload_params"},
                           {"FSDP_SHARDING_STRATEGY", "fsdp_sharding_strategy"},
                           {"FSDP_STATE_DICT_TYPE", "fsdp_state_dict_type"},
                           {"FSDP_TRANSFORMER_CLS_TO_WRAP", "fsdp_transformer_layer_cls_to_wrap"}};
  Variables variables;
  for (const auto& [variable, name] : names) {
    const std::string text = setting_named(name).print(settings);
    if (!text.empty()) variables[variable] = text;
  }
  // Its launcher turns these on, and its library does not.
  for (const char* variable : {"FSDP_USE_ORIG_PARAMS", "FSDP_SYNC_MODULE_STATES"}) {
    if (!environment_variable(variable)) variables[variable] = "true";
  }
  return variables;
}

bool names_python(const std::string& word) {
  const std::string name = std::filesystem::path(word).filename();
  return name.starts_with("python") &&
         name.find_first_not_of("0123456789.t", std::string_view("python").size()) == name.npos;
}

bool is_python_script(const std::string& program) try {
  const std::filesystem::path path = locate(program);
  std::error_code absent;
  if (!std::filesystem::is_regular_file(path, absent)) return false;
  std::string line(256, '\0');
  std::ifstream(path).getline(line.data(), std::ssize(line));
  line.resize(line.find('\0'));
  return line.starts_with("#!") && std::ranges::any_of(split(line.substr(2), ' '), names_python);
} catch (const StartError&) {
  return false;
}

/// Also behind `env`, `uv run` and the like, but not as the value of an option.
bool runs_python(const std::vector<std::string>& command) {
  for (std::size_t i = 0; i < command.size(); ++i) {
    if (command[i].starts_with('-')) continue;
    const bool is_python = names_python(command[i]) || command[i].ends_with(".py");
    if (is_python && (i == 0 || !command[i - 1].starts_with("--"))) return true;
  }
  return !command.empty() && is_python_script(command.front());
}

}  // namespace

Variables accelerate_variables(const Settings& settings) {
  Variables variables = settings.use_fsdp ? fsdp_variables(settings) : Variables();
  // Without it, the program would train alone in each process.
  if (runs_on_cpus(settings)) variables["ACCELERATE_USE_CPU"] = "true";
  for (const char* name : {"mixed_precision", "gradient_accumulation_steps"}) {
    const Setting& setting = setting_named(name);
    if (setting.is_default(settings)) continue;
    variables["ACCELERATE_" + upper_snake(name)] = setting.print(settings);
  }
  return variables;
}

void check_python_settings(const Plan& plan) {
  if (!runs_python(plan.command)) return;
  const Settings& settings = plan.settings;
  std::vector<std::string> lost;
  const auto note = [&](const char* name, const char* reason) {
    const Setting& setting = setting_named(name);
    if (!setting.is_default(settings)) lost.push_back(setting.flag() + " (" + reason + ")");
  };
  note("gradient_clipping", "make it 0, and call accelerator.clip_grad_norm_");
  note("gradient_reduce_dtype", "give the Accelerator a comm_hook or an FSDP plugin");
  note("ddp_bucket_cap_mb", "give the Accelerator DistributedDataParallelKwargs");
  note("fsdp_shard_size", "give the Accelerator a ParallelismConfig");
  note("tp_size", "give the Accelerator a ParallelismConfig");
  note("cp_size", "give the Accelerator a ParallelismConfig");
  note("pp_size", "Accelerate cannot train a pipeline");
  if (!settings.use_fsdp) note("activation_checkpointing", "Accelerate has it only under FSDP");
  if (plan.hosts.empty() ? runs_on_cpus(settings) : !settings.may_use_gpus()) {
    note("use_fsdp", "Accelerate does not shard on CPUs");
  }
  if (policy_for_accelerate(settings) == WrapPolicy::kByClass) {
    note("fsdp_min_num_params", "Accelerate wraps by class or by size, and not by both");
  }
  if (lost.empty()) return;
  fail(
      "a Python program would train without {}. Leave that out of the flags and the config file. "
      "If the script only starts a Muster program, set the MUSTER_ variable for that program",
      fmt::join(lost, " and "));
}

}  // namespace muster::launcher

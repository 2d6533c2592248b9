#include "settings/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <utility>

#include "settings/fail.h"
#include "settings/table.h"

namespace muster {
namespace {

constexpr int kMostProcesses = 65536;
constexpr double kLongestSeconds = 1e8;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const auto first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string upper_snake(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    c = c == '-' ? '_' : static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  }
  return result;
}

template <typename Number>
Number parse_number(std::string_view text, Number lowest, Number highest) {
  Number value{};
  const char* last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value);
  const bool in_range = value >= lowest && value <= highest;
  if (error != std::errc{} || end != last || !in_range) {
    fail("expected a {}number from {} to {}", std::is_integral_v<Number> ? "whole " : "", lowest,
         highest);
  }
  return value;
}

bool parse_boolean(std::string_view text) {
  const std::string word = upper_snake(text);
  for (const char* yes : {"Y", "YES", "T", "TRUE", "ON", "1"}) {
    if (word == yes) return true;
  }
  for (const char* no : {"N", "NO", "F", "FALSE", "OFF", "0"}) {
    if (word == no) return false;
  }
  fail("expected true or false");
}

/// How the text of a value maps to a field and back.
struct Codec {
  std::string value_name;
  std::function<void(Settings&, std::string_view)> parse;
  std::function<std::string(const Settings&)> print;
};

template <typename Number>
Codec number(Number Settings::* field, std::string value_name, Number lowest, Number highest) {
  return {
      std::move(value_name),
      [=](Settings& s, std::string_view text) { s.*field = parse_number(text, lowest, highest); },
      [=](const Settings& s) { return fmt::to_string(s.*field); }};
}

template <typename Number>
Codec optional_number(std::optional<Number> Settings::* field, Number lowest, Number highest) {
  return {
      "N",
      [=](Settings& s, std::string_view text) { s.*field = parse_number(text, lowest, highest); },
      [=](const Settings& s) {
        const auto& value = s.*field;
        return value ? fmt::to_string(*value) : "";
      }};
}

Codec any_text(std::string Settings::* field, std::string value_name) {
  return {std::move(value_name), [=](Settings& s, std::string_view text) { s.*field = text; },
          [=](const Settings& s) { return s.*field; }};
}

/// A shell does not expand the `~` of `--flag=~/file`.
Codec path(std::string Settings::* field, std::string value_name) {
  Codec codec = any_text(field, std::move(value_name));
  codec.parse = [=](Settings& s, std::string_view text) {
    s.*field = text;
    const auto home = environment_variable("HOME");
    if (home && (text == "~" || text.starts_with("~/"))) (s.*field).replace(0, 1, *home);
  };
  return codec;
}

Codec boolean(bool Settings::* field, std::string value_name = "true|false") {
  return {std::move(value_name),
          [=](Settings& s, std::string_view text) { s.*field = parse_boolean(text); },
          [=](const Settings& s) { return fmt::to_string(s.*field); }};
}

Codec on_switch(bool Settings::* field) { return boolean(field, ""); }

/// `words` are in the order of the enumerators.
template <typename Enum>
Codec choice(Enum Settings::* field, const std::vector<std::string>& words) {
  return {fmt::to_string(fmt::join(words, "|")),
          [=](Settings& s, std::string_view text) {
            const auto found = std::ranges::find(words, upper_snake(text), upper_snake);
            if (found == words.end()) fail("this version supports {}", fmt::join(words, ", "));
            s.*field = static_cast<Enum>(found - words.begin());
          },
          [=](const Settings& s) { return words.at(static_cast<std::size_t>(s.*field)); }};
}

Codec name_list(std::vector<std::string> Settings::* field) {
  return {"NAME,...",
          [=](Settings& s, std::string_view text) {
            (s.*field).clear();
            while (!text.empty()) {
              const auto comma = std::min(text.find(','), text.size());
              const auto name = trimmed(text.substr(0, comma));
              if (!name.empty()) (s.*field).emplace_back(name);
              text.remove_prefix(std::min(comma + 1, text.size()));
            }
          },
          [=](const Settings& s) { return fmt::to_string(fmt::join(s.*field, ",")); }};
}

Codec gpu_list() {
  Codec codec = name_list(&Settings::gpu_ids);
  codec.value_name = "ID,...";
  codec.parse = [parse_list = codec.parse](Settings& s, std::string_view text) {
    parse_list(s, upper_snake(text) == "ALL" ? "" : text);
    for (const std::string& id : s.gpu_ids) {
      const bool is_valid = id.find_first_not_of("0123456789") == std::string::npos ||
                            id.starts_with("GPU-") || id.starts_with("MIG-");
      if (!is_valid || std::ranges::count(s.gpu_ids, id) > 1) {
        fail("expected all, or different numbers or UUIDs with commas between, as in 0,2");
      }
    }
  };
  return codec;
}

std::vector<Setting> make_table() {
  std::vector<Setting> table;
  std::string group;
  const auto add = [&](std::string name, Codec codec, std::string help) {
    table.push_back({std::move(name), group, std::move(help), std::move(codec.value_name),
                     std::move(codec.parse), std::move(codec.print)});
  };
  const auto add_per_machine = [&](std::string name, Codec codec, std::string help) {
    add(std::move(name), std::move(codec), std::move(help));
    table.back().is_per_machine = true;
  };

  group = "Processes";
  add("num_processes", optional_number(&Settings::num_processes, 1, kMostProcesses),
      "How many ranks to start, over all machines. By default one for each GPU, or else for each "
      "slot of the hostfile or task of the Slurm allocation, or else for each machine.");
  add("cpu", on_switch(&Settings::cpu), "Run on the CPU, even where there is a GPU.");
  add_per_machine("gpu_ids", gpu_list(), "The GPUs to use on this machine. By default all.");
  add_per_machine(
      "num_cpu_threads_per_process", number(&Settings::num_cpu_threads_per_process, "N", 0, 65536),
      "Threads for each rank. 0: OMP_NUM_THREADS if it is set, else an equal share of the cores.");
  add_per_machine("enable_cpu_affinity", on_switch(&Settings::enable_cpu_affinity),
                  "Pin each rank to its share of the cores.");
  add_per_machine("cpu_allocator_cache", boolean(&Settings::cpu_allocator_cache),
                  "Reuse the memory of large freed tensors instead of returning it to the system.");

  group = "Supervision";
  add("grace_period", number(&Settings::grace_period_seconds, "SECONDS", 0.0, kLongestSeconds),
      "How long ranks have to end after Ctrl-C or SIGTERM before they are killed.");
  add("max_restarts", number(&Settings::max_restarts, "N", 0, 1'000'000),
      "How often to start all ranks again after one has failed.");
  add_per_machine("log_dir", path(&Settings::log_dir, "DIR"),
                  "Also append each rank's output to DIR/rank-N.log.");

  group = "Several machines";
  add("num_machines", optional_number(&Settings::num_machines, 1, kMostProcesses),
      "How many machines take part. Without a hostfile, run muster launch on each.");
  add_per_machine("machine_rank", optional_number(&Settings::machine_rank, 0, kMostProcesses),
                  "Which of them this is, from 0.");
  add_per_machine("main_process_ip", any_text(&Settings::main_process_ip, "ADDRESS"),
                  "The name or address at which the others reach machine 0.");
  add_per_machine(
      "main_process_port", number(&Settings::main_process_port, "PORT", 0, 65535),
      "The port on which they meet. 0: 29500 for several launchers, and else any free one.");
  add("rdzv_id", any_text(&Settings::rdzv_id, "NAME"),
      "A name for the job. Without one, only launchers with the same program and arguments can "
      "join.");
  add_per_machine("mpirun_hostfile", path(&Settings::mpirun_hostfile, "FILE"),
                  "Start the ranks on these machines, through mpirun.");

  group = "Communication";
  add("backend", choice(&Settings::backend, {"auto", "shm", "mpi", "nccl"}),
      "How ranks exchange data. auto: nccl on GPUs, shm on one machine, and else mpi.");
  add_per_machine("timeout", number(&Settings::timeout_seconds, "SECONDS", 0.001, kLongestSeconds),
                  "How long a rank or a launcher waits for the others before it gives up.");
  add("ddp_bucket_cap_mb", number(&Settings::ddp_bucket_cap_mib, "MIB", 0.0, 1e6),
      "How much gradient DDP reduces at a time.");

  group = "Training";
  add("mixed_precision", choice(&Settings::mixed_precision, {"no", "fp16", "bf16"}),
      "Compute in half precision, on float32 master weights. fp16 also scales the loss.");
  add("gradient_reduce_dtype",
      choice(&Settings::gradient_reduce_dtype, {"auto", "fp32", "fp16", "bf16"}),
      "The type in which gradients travel between ranks. auto: that of their weights.");
  add("gradient_accumulation_steps",
      number(&Settings::gradient_accumulation_steps, "N", 1, 1'000'000),
      "How many batches make one optimizer step.");
  add("gradient_clipping", number(&Settings::gradient_clipping, "NORM", 0.0, 1e30),
      "Clip the gradients to this norm before each optimizer step. 0: do not.");
  add("activation_checkpointing", boolean(&Settings::activation_checkpointing),
      "Compute a block's activations again in the backward pass, instead of keeping them.");

  group = "FSDP";
  add("use_fsdp", on_switch(&Settings::use_fsdp),
      "Shard parameters, gradients and optimizer state. Without it, several ranks use DDP.");
  add("fsdp_sharding_strategy",
      choice(&Settings::fsdp_sharding,
             {"FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"}),
      "What is sharded, and over which ranks.");
  add("fsdp_shard_size", optional_number(&Settings::fsdp_shard_size, 1, kMostProcesses),
      "Under hybrid sharding, how many ranks share one copy of the model. By default those of one "
      "machine.");
  add("fsdp_offload_params", boolean(&Settings::fsdp_offload_params),
      "Keep the shards of parameters, gradients and optimizer state in the CPU's memory.");
  add("fsdp_forward_prefetch", boolean(&Settings::fsdp_forward_prefetch),
      "In the forward pass, gather the next unit while the present one computes.");
  add("fsdp_backward_prefetch",
      choice(&Settings::fsdp_backward_prefetch, {"BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"}),
      "In the backward pass, gather the next unit before the present one's gradients are computed, "
      "after that, or only when it is needed.");
  add("fsdp_ignored_modules", any_text(&Settings::fsdp_ignored_modules, "REGEX"),
      "Modules whose whole path matches stay whole on every rank, as under DDP.");
  add("fsdp_state_dict_type",
      choice(&Settings::fsdp_state_dict_type, {"SHARDED_STATE_DICT", "FULL_STATE_DICT"}),
      "Whether each rank writes its own part of a checkpoint, or rank 0 writes whole tensors.");
  add("fsdp_auto_wrap_policy",
      choice(&Settings::fsdp_wrap_policy,
             {"AUTO", "TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"}),
      "How the model is cut into units. AUTO follows the next two settings if one is given, and "
      "else finds the repeated blocks.");
  add("fsdp_transformer_layer_cls_to_wrap", name_list(&Settings::fsdp_wrap_classes),
      "Each module of these classes is a unit.");
  add("fsdp_min_num_params",
      optional_number<std::int64_t>(&Settings::fsdp_min_num_params, 0,
                                    std::numeric_limits<std::int64_t>::max()),
      "Each module with this many parameters outside smaller units is a unit. Under "
      "SIZE_BASED_WRAP the default is 100000000.");
  return table;
}

}  // namespace

std::string Setting::flag() const {
  std::string dashed = "--" + name;
  std::ranges::replace(dashed, '_', '-');
  return dashed;
}

std::string Setting::variable() const { return "MUSTER_" + upper_snake(name); }

void Setting::assign(Settings& settings, std::string_view text, std::string_view source) const {
  try {
    parse(settings, trimmed(text));
  } catch (const Error& error) {
    fail("{} is '{}': {}", source, text, error.what());
  }
}

const std::vector<Setting>& setting_table() {
  static const std::vector<Setting> table = make_table();
  return table;
}

Settings settings_from_environment() {
  Settings settings;
  for (const Setting& setting : setting_table()) {
    if (const auto text = environment_variable(setting.variable())) {
      setting.assign(settings, *text, setting.variable());
    }
  }
  return settings;
}

SettingTexts print_settings(const Settings& settings) {
  SettingTexts texts;
  for (const Setting& setting : setting_table()) texts[setting.name] = setting.print(settings);
  return texts;
}

Settings parse_settings(const SettingTexts& texts) {
  Settings settings;
  for (const Setting& setting : setting_table()) {
    const auto text = texts.find(setting.name);
    if (text != texts.end() && !text->second.empty()) {
      setting.assign(settings, text->second, setting.flag());
    }
  }
  return settings;
}

void check_consistent(const Settings& settings) {
  if (settings.cpu && settings.backend == Backend::kNccl) {
    fail("--backend nccl is for GPUs, but --cpu was given too; leave one of them out");
  }
  if (!settings.gpu_ids.empty() && !settings.may_use_gpus()) {
    fail("--gpu-ids has no effect with --cpu, or with a --backend for CPUs; leave one of them out");
  }
  const Settings defaults;
  for (const Setting& setting : setting_table()) {
    if (!settings.use_fsdp && setting.name.starts_with("fsdp_") &&
        setting.print(settings) != setting.print(defaults)) {
      fail("{} has no effect without --use-fsdp; add that, or leave this out", setting.flag());
    }
  }
  if (settings.fsdp_shard_size && !settings.is_hybrid()) {
    fail(
        "--fsdp-shard-size has no effect unless --fsdp-sharding-strategy is HYBRID_SHARD or "
        "HYBRID_SHARD_ZERO2; add that, or leave this out");
  }
  const WrapPolicy policy = settings.fsdp_wrap_policy;
  if (!settings.fsdp_wrap_classes.empty() &&
      (policy == WrapPolicy::kBySize || policy == WrapPolicy::kNone)) {
    fail(
        "--fsdp-transformer-layer-cls-to-wrap has no effect under this --fsdp-auto-wrap-policy; "
        "use TRANSFORMER_BASED_WRAP, or leave one of them out");
  }
  if (settings.fsdp_min_num_params && policy == WrapPolicy::kNone) {
    fail("--fsdp-min-num-params has no effect under NO_WRAP; leave one of them out");
  }
}

std::optional<std::string> environment_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> integer_variable(const std::string& name, int lowest, int highest) {
  const auto text = environment_variable(name);
  if (!text) return std::nullopt;
  try {
    return parse_number(trimmed(*text), lowest, highest);
  } catch (const Error& error) {
    fail("{} is '{}': {}", name, *text, error.what());
  }
}

}  // namespace muster

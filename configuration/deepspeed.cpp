#include "configuration/deepspeed.h"

#include <set>

#include "configuration/accelerate_keys.h"
#include "settings/fail.h"
#include "settings/text.h"

namespace muster::configuration {
namespace {

/// Accelerate's, where the stage is not given or is `auto`.
constexpr int kDefaultStage = 2;

bool is_auto(const Entry& entry) { return lower_snake(entry.text) == "auto"; }

/// Accelerate takes it from the working folder; beside the config file is where people keep it.
std::filesystem::path deepspeed_file(const Entry& entry) {
  std::filesystem::path path = with_home(entry.text);
  std::filesystem::path beside = std::filesystem::path(entry.origin.file).parent_path() / path;
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored)) return path;
  if (std::filesystem::exists(beside, ignored)) return beside;
  fail("{}, but there is no such file; correct the path, or remove it and give zero_stage",
       stated(entry));
}

/// DeepSpeed's own file comes after flags and variables, and before the config file.
void merge_entry(Entries& entries, const std::string& name, const Entry& entry, Notices& notices) {
  const Entry* rival = entries.find(name);
  if (rival != nullptr && !is_auto(*rival)) {
    if (rival->origin.file.empty()) return;
    const AccelerateKey* key = find_accelerate_key(name);
    if (key != nullptr && !key->refusal.empty() && !key->asks_for_nothing(rival->text)) return;
    const bool is_same = key != nullptr ? lower_snake(rival->text) == lower_snake(entry.text)
                                        : agree(name, *rival, entry);
    if (!is_same) {
      const std::string clash = fmt::format("{}, but {}", stated(*rival), stated(entry));
      if (rival->origin.file == entry.origin.file) fail("{}; keep one of them", clash);
      notices.push_back(clash + ", which counts");
    }
  }
  entries.take(name);
  entries.add(name, entry);
}

/// `entry` says whether one type is enabled.
void merge_precision(Entries& entries, Entry entry, Notices& notices) {
  const std::string type = entry.section == "fp16" ? "fp16" : "bf16";
  const std::optional<bool> is_enabled = as_boolean(entry.text);
  if (!is_enabled) fail("{}: expected true, false or auto", stated(entry));
  if (*is_enabled) {
    entry.text = type;
    merge_entry(entries, "mixed_precision", entry, notices);
    return;
  }
  const Entry* rival = entries.find("mixed_precision");
  if (rival != nullptr && !rival->origin.file.empty() && lower_snake(rival->text) == type) {
    notices.push_back(fmt::format("{}, but {}, which counts", stated(entry), stated(*rival)));
  }
}

/// Returns the stage that holds if none is named.
int read_deepspeed_file(Entries& entries, const Entry& naming, Notices& notices) {
  static const std::map<std::string, std::string> names = {
      {"zero_optimization.stage", "zero_stage"},
      {"zero_optimization.offload_optimizer.device", "offload_optimizer_device"},
      {"zero_optimization.offload_param.device", "offload_param_device"},
      {"zero_optimization.cpu_offload", "offload_optimizer_device"},
      {"zero_optimization.cpu_offload_param", "offload_param_device"},
      {"tensor_parallel.autotp_size", "tp_size"},
      {"sequence_parallel_size", "parallelism_config_sp_size"},
      {"gradient_accumulation_steps", "gradient_accumulation_steps"},
      {"gradient_clipping", "gradient_clipping"},
      {"fp16.enabled", "mixed_precision"},
      {"bf16.enabled", "mixed_precision"},
      {"bfloat16.enabled", "mixed_precision"}};
  Document document = parse_yaml(read_config_text(deepspeed_file(naming)));
  // One key stands for a section of which nothing is read, and none for one that is switched off.
  std::set<std::string> covered;
  for (const Entry& entry : document) {
    if (entry.key == "enabled" && as_boolean(entry.text) == false) covered.insert(entry.section);
  }
  int default_stage = 0;  // DeepSpeed's own.
  for (Entry& entry : document) {
    const std::string path = entry.section.empty() ? entry.key : entry.section + "." + entry.key;
    entry.origin.name = path;
    entry.origin.level = naming.origin.level;
    if (path == "zero_optimization.stage") default_stage = kDefaultStage;
    if (entry.text.empty() || is_auto(entry)) continue;
    const auto name = names.find(path);
    if (name == names.end()) {
      const std::string section = path.substr(0, path.find('.'));
      if (as_boolean(entry.text) != false &&
          (section == "zero_optimization" || covered.insert(section).second)) {
        entries.set_aside(entry);
      }
    } else if (name->second == "mixed_precision") {
      merge_precision(entries, entry, notices);
    } else if (!entry.key.starts_with("cpu_offload")) {
      merge_entry(entries, name->second, entry, notices);
    } else if (as_boolean(entry.text) != false) {
      entry.text = "cpu";
      merge_entry(entries, name->second, entry, notices);
    }
  }
  return default_stage;
}

/// The entry that asks for offloading, if one does.
std::optional<Entry> take_offload(Entries& entries) {
  std::optional<Entry> offload;
  std::optional<Entry> refusal;
  for (const char* name : {"offload_optimizer_device", "offload_param_device"}) {
    const std::optional<Entry> entry = entries.take(name);
    if (!entry || is_auto(*entry)) continue;
    const std::string device = lower_snake(entry->text);
    if (device == "cpu" || device == "nvme" || device == "true") {
      if (!offload || device == "nvme") offload = entry;
    } else if (device == "none" || device == "false") {
      refusal = entry;
    } else {
      fail("{}: expected none, cpu or nvme", stated(*entry));
    }
  }
  if (refusal && !offload) entries.suggest("fsdp_offload_params", "false", *refusal);
  return offload;
}

/// Stage 1 shards less than any strategy that shards at all, and computes the same.
std::string strategy_for(int stage) { return stage == 3 ? "FULL_SHARD" : "SHARD_GRAD_OP"; }

}  // namespace

std::optional<std::string> Zero::notice(const Layer& layer) const {
  const Settings settings =
      settings_of(layer, {"use_fsdp", "fsdp_sharding_strategy", "fsdp_offload_params"});
  if (settings.use_fsdp == (stage == 0)) return std::nullopt;
  std::string text = fmt::format("{}: Muster has no DeepSpeed, so ZeRO", origin.describe());
  if (stage == 0) return text + " stage 0 runs as DDP";
  const std::string strategy = setting_named("fsdp_sharding_strategy").print(settings);
  if (stage && strategy == strategy_for(*stage)) text += fmt::format(" stage {}", *stage);
  text += " runs as FSDP with " + strategy;
  if (offload && settings.fsdp_offload_params) {
    text += fmt::format(", and {} as fsdp_offload_params, which keeps the shards in RAM{}",
                        offload->origin.name,
                        lower_snake(offload->text) == "nvme" ? " and not on NVMe" : "");
  }
  return text;
}

Zero translate_deepspeed(Entries& entries, const Entry& mode, Notices& notices) {
  std::optional<int> stage;
  if (!entries.is_true("use_fsdp") || mode.origin.level == Level::kFile) stage = kDefaultStage;
  const std::optional<Entry> file = entries.take("deepspeed_config_file");
  if (file && !file->text.empty() && lower_snake(file->text) != "none") {
    stage = read_deepspeed_file(entries, *file, notices);
  }
  for (const char* name : {"gradient_accumulation_steps", "gradient_clipping", "zero_stage"}) {
    const Entry* entry = entries.find(name);
    if (entry != nullptr && is_auto(*entry)) entries.take(name);
  }
  const std::optional<Entry> named = entries.take("zero_stage");
  if (named) stage = whole_number(*named, 0, 3);
  Entry source = named.value_or(mode);
  if (mode.key == "use_deepspeed") source.origin.level = mode.origin.level;

  if (stage) entries.imply("use_fsdp", stage == 0 ? "false" : "true", source);
  if (stage == 0 || !entries.is_true("use_fsdp")) {
    const std::optional<Entry> offload = take_offload(entries);
    if (offload && !outranks(*entries.find("use_fsdp"), *offload)) entries.set_aside(*offload);
    return {stage, source.origin};
  }
  if (named) {
    entries.imply("fsdp_sharding_strategy", strategy_for(*stage), source);
  } else if (stage) {
    entries.suggest("fsdp_sharding_strategy", strategy_for(*stage), source);
  }
  return {stage, source.origin, translate_offload(entries)};
}

std::optional<Entry> translate_offload(Entries& entries) {
  std::optional<Entry> offload = take_offload(entries);
  if (offload) entries.imply("fsdp_offload_params", "true", *offload);
  return offload;
}

}  // namespace muster::configuration

#include "configuration/deepspeed.h"

#include <set>

#include "settings/fail.h"
#include "settings/text.h"

namespace muster::configuration {
namespace {

Entry with_text(Entry entry, std::string text) {
  entry.text = std::move(text);
  return entry;
}

/// Accelerate takes it from the working folder; beside the config file is where people keep it.
std::filesystem::path deepspeed_file(const Entry& entry) {
  std::filesystem::path path = with_home(entry.text);
  std::filesystem::path beside = std::filesystem::path(entry.origin.file).parent_path() / path;
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored)) return path;
  if (std::filesystem::exists(beside, ignored)) return beside;
  fail("{}, but there is no such file; correct the path, or give zero_stage in its place",
       stated(entry));
}

/// What DeepSpeed's own file says comes before what Accelerate's does.
void read_deepspeed_file(Entries& entries, const Entry& naming) {
  static const std::map<std::string, std::string> names = {
      {"zero_optimization.stage", "zero_stage"},
      {"zero_optimization.offload_optimizer.device", "offload_optimizer_device"},
      {"zero_optimization.offload_param.device", "offload_param_device"},
      {"zero_optimization.cpu_offload", "offload_optimizer_device"},
      {"tensor_parallel.autotp_size", "tp_size"},
      {"sequence_parallel_size", "parallelism_config_sp_size"},
      {"gradient_accumulation_steps", "gradient_accumulation_steps"},
      {"gradient_clipping", "gradient_clipping"},
      {"fp16.enabled", "mixed_precision"},
      {"bf16.enabled", "mixed_precision"}};
  std::set<std::string> sections_set_aside;
  for (Entry& entry : parse_yaml(read_config_text(deepspeed_file(naming)))) {
    const std::string path = entry.section.empty() ? entry.key : entry.section + "." + entry.key;
    entry.origin.name = path;
    entry.origin.level = naming.origin.level;
    if (entry.text.empty() || lower_snake(entry.text) == "auto") continue;
    const auto name = names.find(path);
    if (name == names.end()) {
      const bool is_first = sections_set_aside.insert(path.substr(0, path.find('.'))).second;
      if (is_first && as_boolean(entry.text) != false) entries.set_aside(entry);
      continue;
    }
    if (name->second == "mixed_precision") {
      if (as_boolean(entry.text) != true) continue;
      entry.text = entry.section;
    }
    entries.take(name->second);
    entries.add(name->second, entry);
  }
}

/// The entry that asks for offloading, if one does.
std::optional<Entry> take_offload(Entries& entries) {
  std::optional<Entry> offload;
  for (const char* name : {"offload_optimizer_device", "offload_param_device"}) {
    const std::optional<Entry> entry = entries.take(name);
    if (!entry) continue;
    const std::string device = lower_snake(entry->text);
    if (device == "cpu" || device == "nvme" || device == "true") {
      if (!offload || device == "nvme") offload = entry;
    } else if (device != "none" && device != "false") {
      fail("{}: expected none, cpu or nvme", stated(*entry));
    }
  }
  return offload;
}

}  // namespace

void translate_deepspeed(Entries& entries, const Entry& mode, std::optional<int> default_stage,
                         Notices& notices) {
  if (const auto file = entries.take("deepspeed_config_file")) {
    read_deepspeed_file(entries, *file);
    default_stage = 0;  // DeepSpeed's own.
  }
  for (const char* name : {"gradient_accumulation_steps", "gradient_clipping"}) {
    const Entry* entry = entries.find(name);
    if (entry != nullptr && lower_snake(entry->text) == "auto") entries.take(name);
  }
  const std::optional<Entry> named = entries.take("zero_stage");
  const std::optional<int> stage = named ? whole_number(*named, 0, 3) : default_stage;
  const Entry& source = named ? *named : mode;
  const std::optional<Entry> offload = take_offload(entries);

  std::string notice =
      fmt::format("{}: Muster has no DeepSpeed, so ZeRO", source.origin.describe());
  if (stage == 0) {
    entries.add("use_fsdp", with_text(source, "false"));
    if (offload) entries.set_aside(*offload);
    notices.push_back(notice + " stage 0 runs as DDP");
    return;
  }
  if (stage) {
    // Stage 1 shards less than any strategy that shards at all, and computes the same.
    const std::string strategy = stage == 3 ? "FULL_SHARD" : "SHARD_GRAD_OP";
    entries.add("use_fsdp", with_text(source, "true"));
    entries.add("fsdp_sharding_strategy", with_text(source, strategy));
    notice += fmt::format(" stage {} runs as FSDP with {}", *stage, strategy);
  } else {
    notice += " runs as FSDP";
  }
  if (offload) {
    entries.add("fsdp_offload_params", with_text(*offload, "true"));
    notice += fmt::format(", and {} as fsdp_offload_params, which keeps the shards in RAM{}",
                          offload->origin.name,
                          lower_snake(offload->text) == "nvme" ? " and not on NVMe" : "");
  }
  notices.push_back(notice);
}

}  // namespace muster::configuration

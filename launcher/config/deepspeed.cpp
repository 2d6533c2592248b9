#include "launcher/config/deepspeed.h"

#include "base/fail.h"
#include "base/text.h"
#include "launcher/config/deepspeed_file.h"

namespace muster::configuration {
namespace {

/// Accelerate's, where the stage is not given or is `auto`.
constexpr int kDefaultStage = 2;
/// The same for the norm to which gradients are clipped.
constexpr const char* kDefaultNorm = "1.0";

/// Returns whether it did. Accelerate's flags for other modes turn DeepSpeed off, defaults and all.
bool clip_by_default(Entries& entries, const Entry& mode) {
  for (const char* other : {"use_fsdp", "multi_gpu"}) {
    if (entries.is_true(other) && outranks(*entries.find(other), mode)) return false;
  }
  if (entries.find("gradient_clipping") != nullptr) return false;
  entries.suggest("gradient_clipping", kDefaultNorm, mode);
  return true;
}

/// Below stage 3 DeepSpeed keeps whole parameters on each GPU, whatever this key says.
void drop_parameter_offload(Entries& entries) {
  const std::string name = "offload_param_device";
  const Entry* entry = entries.find(name);
  const std::string device = entry == nullptr ? "" : lower_snake(entry->text);
  if (device == "cpu" || device == "nvme" || device == "true") {
    entries.set_aside(entries.take(name).value());
  }
}

/// Without a path, the entry for the device asks for no more than `cpu` does.
void translate_nvme_path(Entries& entries) {
  const Entry* device = entries.find("offload_optimizer_device");
  const Entry* path = entries.find("offload_optimizer_nvme_path");
  if (device == nullptr || path == nullptr || lower_snake(device->text) != "nvme" ||
      lower_snake(path->text) == "none" || is_auto(*path)) {
    return;
  }
  const Entry given = entries.take("offload_optimizer_nvme_path").value();
  entries.imply("optimizer_state_dir", given.text, given);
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

std::optional<std::string> strategy_warning(const Zero& zero, const Layer& layer) {
  const Settings settings = settings_of(
      layer, {"use_fsdp", "fsdp_sharding_strategy", "fsdp_offload_params", "optimizer_state_dir"});
  const std::optional<int> stage = zero.stage;
  if (settings.use_fsdp == (stage == 0)) return std::nullopt;
  std::string text = fmt::format("{}: Muster has no DeepSpeed, so ZeRO", zero.origin.describe());
  if (stage == 0) return text + " stage 0 runs as DDP";
  const std::string strategy = setting_named("fsdp_sharding_strategy").print(settings);
  if (stage && strategy == strategy_for(*stage)) text += fmt::format(" stage {}", *stage);
  text += " runs as FSDP with " + strategy;
  if (zero.offload && settings.fsdp_offload_params) {
    const bool has_path = !settings.optimizer_state_dir.empty();
    const bool is_nvme = lower_snake(zero.offload->text) == "nvme";
    text += fmt::format(", and {} as fsdp_offload_params, which keeps the shards in RAM{}",
                        zero.offload->origin.name, is_nvme && !has_path ? " and not on NVMe" : "");
    if (has_path) text += ", with the optimizer's state in " + settings.optimizer_state_dir;
  }
  return text;
}

/// `stage` holds unless the entries name one.
Zero translate_stage(Entries& entries, const Entry& mode, std::optional<int> stage) {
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
  if (stage && *stage < 3) drop_parameter_offload(entries);
  return {stage, source.origin, translate_offload(entries)};
}

}  // namespace

std::optional<std::string> Zero::warn(const Layer& layer) const {
  std::optional<std::string> text = strategy_warning(*this, layer);
  if (!clips_by_default) return text;
  return fmt::format("{}gradient_clipping is {}, as under Accelerate where DeepSpeed is given none",
                     text ? *text + "; " : "", kDefaultNorm);
}

Zero translate_deepspeed(Entries& entries, const Entry& mode, Warnings& warnings) {
  std::optional<int> stage;
  if (!entries.is_true("use_fsdp") || mode.origin.level == Level::kFile) stage = kDefaultStage;
  DeepSpeedFile file;
  const std::optional<Entry> naming = entries.take("deepspeed_config_file");
  if (naming && !naming->text.empty() && lower_snake(naming->text) != "none") {
    file = read_deepspeed_file(entries, *naming, warnings);
    stage = file.has_stage ? kDefaultStage : 0;  // DeepSpeed's own default.
  }
  for (const char* name : {"gradient_accumulation_steps", "gradient_clipping", "zero_stage"}) {
    const Entry* entry = entries.find(name);
    if (entry != nullptr && is_auto(*entry)) entries.take(name);
  }
  const bool clips_by_default = clip_by_default(entries, mode);
  Zero zero = translate_stage(entries, mode, stage);
  zero.batch_sizes = std::move(file.batch_sizes);
  zero.clips_by_default = clips_by_default;
  return zero;
}

std::optional<Entry> translate_offload(Entries& entries) {
  translate_nvme_path(entries);
  std::optional<Entry> offload = take_offload(entries);
  if (offload) entries.imply("fsdp_offload_params", "true", *offload);
  return offload;
}

}  // namespace muster::configuration

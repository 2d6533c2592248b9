#include "launcher/config/accelerate.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/config/accelerate_keys.h"
#include "launcher/config/deepspeed.h"
#include "launcher/config/entries.h"

namespace muster::configuration {
namespace {

bool reshards(Sharding sharding) {
  return sharding == Sharding::kFullShard || sharding == Sharding::kHybridShard;
}

Sharding sharding_with(bool reshard, bool is_hybrid) {
  if (is_hybrid) return reshard ? Sharding::kHybridShard : Sharding::kHybridShardZero2;
  return reshard ? Sharding::kFullShard : Sharding::kShardGradOp;
}

bool is_hybrid(Sharding sharding) { return Settings{.fsdp_sharding = sharding}.is_hybrid(); }

Sharding sharding_named(const Entry& entry) {
  return settings_of({{"fsdp_sharding_strategy", {entry.text, entry.origin}}}).fsdp_sharding;
}

bool has_text(const Entries& entries, const std::string& name, std::string_view text) {
  const Entry* entry = entries.find(name);
  return entry != nullptr && lower_snake(entry->text) == text;
}

/// For each name, the entry of the highest level.
Entries merged(const Statements& statements, Warnings& warnings) {
  Entries file(statements.keys, warnings);
  if (const Entry* count = file.find("num_processes"); count != nullptr && count->text == "-1") {
    file.take("num_processes");
  }
  // PyTorch's host runs ahead of the GPU, so under its `false` the next unit is still gathered
  // while the present one computes. That is what `true` does here.
  if (const Entry* prefetch = file.find("fsdp_forward_prefetch");
      prefetch != nullptr && prefetch->section == "fsdp_config" &&
      as_boolean(prefetch->text) == false) {
    file.take("fsdp_forward_prefetch");
  }
  file.add(statements.toml);
  Entries above(statements.flags, warnings);
  above.add(statements.environment);

  // Every file of Accelerate's has these, and so has its import. They must not stand in the way of
  // flags that bring more machines.
  const Entry* hostfile = above.find("mpirun_hostfile");
  if (has_text(file, "num_machines", "1") &&
      (above.find("num_machines") != nullptr || (hostfile != nullptr && !hostfile->text.empty()))) {
    file.take("num_machines");
    file.take("machine_rank");
  }
  // Two names for one thing.
  for (const std::string size : {"tp_size", "cp_size"}) {
    if (above.find(size) != nullptr) file.take("parallelism_config_" + size);
    if (above.find("parallelism_config_" + size) != nullptr) file.take(size);
  }
  file.lay_under(std::move(above));
  return file;
}

/// Rewrites entries until all that have a meaning here bear the names of settings.
class Translator {
 public:
  Translator(Entries entries, Warnings& warnings)
      : entries_(std::move(entries)), warnings_(warnings) {}

  Translation translate() && {
    const std::optional<Entry> type = entries_.take("distributed_type");
    const std::string mode = type ? upper_snake(type->text) : "";
    translate_device(type, mode);
    translate_fp16();
    for (const std::string name : {"tp_size", "cp_size"}) {
      if (const auto size = entries_.take("parallelism_config_" + name)) {
        entries_.imply(name, size->text, *size);
      }
    }

    if (type) translate_type(*type, mode);

    std::optional<Zero> zero;
    if (const auto asking = take_call_for_deepspeed(mode == "DEEPSPEED" ? type : std::nullopt)) {
      if (mode == "DEEPSPEED") entries_.set_aside_section("fsdp_config");
      zero = translate_deepspeed(entries_, *asking, warnings_);
    } else {
      if (!type) refuse_sections_without_mode();
      entries_.set_aside_section("deepspeed_config");
      translate_offload(entries_);
    }
    translate_multi_gpu();

    if (!entries_.is_true("use_fsdp")) drop_fsdp_keys(/*are_moot=*/mode == "FSDP");
    translate_fsdp();
    if (mode == "NO" || mode == "FALSE") keep_to_one_process(*type);
    drop_unused_size();
    check_gpu_count();

    Layer layer = std::move(entries_).finish(warnings_);
    if (const auto warning = zero ? zero->warn(layer) : std::nullopt) warnings_.push_back(*warning);
    return {std::move(layer), zero ? zero->batch_sizes : std::nullopt};
  }

 private:
  static constexpr const char* kReplicas = "parallelism_config_dp_replicate_size";
  static constexpr const char* kShards = "parallelism_config_dp_shard_size";

  void translate_device(const std::optional<Entry>& type, const std::string& mode) {
    if (const auto cpu = entries_.take("use_cpu")) {
      const std::optional<bool> value = as_boolean(cpu->text);
      if (!value) fail("{}: expected true or false", stated(*cpu));
      if (*value || mode != "MULTI_CPU") {
        entries_.imply("cpu", fmt::to_string(*value), *cpu);
      } else if (!is_overridden({"cpu"})) {
        // `accelerate config update` adds it to any file that lacks it.
        warnings_.push_back(fmt::format("{}, but {}, which counts", stated(*cpu), stated(*type)));
      }
    }
    if (mode == "FSDP" || mode == "DEEPSPEED") entries_.suggest("cpu", "false", *type);
  }

  void translate_fp16() {
    const std::optional<Entry> fp16 = entries_.take_if_true("fp16");
    if (!fp16) return;
    const Entry* precision = entries_.find("mixed_precision");
    if (precision != nullptr && lower_snake(precision->text) != "fp16" &&
        !outranks(*precision, *fp16)) {
      warnings_.push_back(
          fmt::format("{}, but {}, which counts", stated(*fp16), stated(*precision)));
    }
    entries_.suggest("mixed_precision", "fp16", *fp16);
  }

  void translate_type(const Entry& type, const std::string& mode) {
    if (mode == "FSDP") {
      entries_.imply("use_fsdp", "true", type);
    } else if (mode == "MULTI_GPU" || mode == "TP") {
      ask_for_nccl(type);
    } else if (mode == "MULTI_CPU") {
      entries_.imply("cpu", "true", type);
    } else if (mode != "DEEPSPEED" && mode != "NO" && mode != "FALSE") {
      refuse_mode(type, mode);
    }
  }

  void ask_for_nccl(const Entry& source) {
    if (has_text(entries_, "backend", "auto") && !outranks(*entries_.find("backend"), source)) {
      entries_.take("backend");
    }
    entries_.imply("backend", "nccl", source);
  }

  void translate_multi_gpu() {
    const std::optional<Entry> multi_gpu = entries_.take_if_true("multi_gpu");
    if (!multi_gpu) return;
    ask_for_nccl(*multi_gpu);
    // It means DDP, unless other flags ask for sharding.
    const Entry* fsdp = entries_.find("use_fsdp");
    if (fsdp == nullptr || fsdp->origin.level < multi_gpu->origin.level) {
      entries_.suggest("use_fsdp", "false", *multi_gpu);
    }
  }

  /// A flag that asks for DeepSpeed, or else `otherwise`.
  std::optional<Entry> take_call_for_deepspeed(std::optional<Entry> otherwise) {
    if (auto asked = entries_.take_if_true("use_deepspeed")) return asked;
    for (const char* name : {"zero_stage", "deepspeed_config_file"}) {
      if (!is_overridden({name})) continue;
      if (!has_text(entries_, name, "") && !has_text(entries_, name, "none")) {
        return *entries_.find(name);
      }
      entries_.take(name);
    }
    return otherwise;
  }

  void refuse_sections_without_mode() const {
    if (entries_.find("use_fsdp") != nullptr || entries_.is_true("multi_gpu")) return;
    for (const char* section : {"fsdp_config", "deepspeed_config"}) {
      if (const Entry* entry = entries_.find_in(section)) {
        fail("{} is in {}, but the file has no distributed_type; add one, as in FSDP",
             entry->origin.describe(), section);
      }
    }
  }

  void keep_to_one_process(const Entry& type) {
    if (is_overridden(
            {"num_processes", "use_fsdp", "backend", "num_machines", "mpirun_hostfile"})) {
      return;
    }
    for (const char* name : {"num_processes", "num_machines"}) {
      const Entry* count = entries_.find(name);
      if (count != nullptr && whole_number(*count, 1, kMaxProcesses) > 1) {
        fail(
            "{}, which means one process, but {}; make that 1, or the type MULTI_CPU, MULTI_GPU "
            "or FSDP",
            stated(type), stated(*count));
      }
    }
    entries_.suggest("num_processes", "1", type);
  }

  void refuse_mode(const Entry& type, const std::string& mode) const {
    const std::string supported = "NO, MULTI_CPU, MULTI_GPU, FSDP and DEEPSPEED";
    static const std::map<std::string, std::string> lacking = {
        {"XLA", "does not run on TPUs"},
        {"TPU", "does not run on TPUs"},
        {"MEGATRON_LM", "has no Megatron-LM"}};
    if (const auto lack = lacking.find(mode); lack != lacking.end()) {
      fail("{}: Muster {}; it supports {}", stated(type), lack->second, supported);
    }
    for (const char* other : {"MPS", "MULTI_NPU", "MULTI_MLU", "MULTI_SDAA", "MULTI_MUSA",
                              "MULTI_XPU", "MULTI_HPU", "MULTI_NEURON"}) {
      if (mode != other) continue;
      if (is_overridden({"cpu"}) && entries_.is_true("cpu")) return;
      fail("{}: Muster runs on CPUs and on NVIDIA's GPUs only; --cpu runs this file on the CPU",
           stated(type));
    }
    fail("{}: Muster supports {}", stated(type), supported);
  }

  /// Those of the file, for a job without FSDP.
  void drop_fsdp_keys(bool are_moot) {
    if (!are_moot) entries_.set_aside_section("fsdp_config");
    for (const char* name : {"fsdp_activation_checkpointing", "fsdp_version",
                             "fsdp_reshard_after_forward", kReplicas, kShards}) {
      const std::optional<Entry> entry = is_overridden({name}) ? std::nullopt : entries_.take(name);
      if (entry && !are_moot && !find_accelerate_key(name)->asks_for_nothing(entry->text)) {
        entries_.set_aside(*entry);
      }
    }
  }

  void translate_fsdp() {
    if (const auto checkpointing = entries_.take("fsdp_activation_checkpointing")) {
      entries_.imply("activation_checkpointing", checkpointing->text, *checkpointing);
    }
    const std::optional<Entry> version = entries_.take("fsdp_version");
    const bool is_fsdp2 = version && whole_number(*version, 1, 2) == 2;
    std::optional<Entry> named;
    if (const Entry* entry = entries_.find("fsdp_sharding_strategy")) named = *entry;
    const std::optional<Entry> reshard = entries_.take("fsdp_reshard_after_forward");
    if (reshard && !(named && outranks(*named, *reshard))) {
      translate_reshard(*reshard, named, is_fsdp2);
    }
    translate_mesh(named);
  }

  /// FSDP2 has a boolean there, and the wizard's files for FSDP1 have the strategy.
  void translate_reshard(const Entry& reshard, const std::optional<Entry>& named, bool is_fsdp2) {
    const Sharding other = named ? sharding_named(*named) : Sharding::kFullShard;
    const std::optional<bool> value = as_boolean(reshard.text);
    const Sharding wanted =
        value ? sharding_with(*value, is_hybrid(other)) : sharding_named(reshard);
    if (!value && is_fsdp2) {
      warnings_.push_back(fmt::format(
          "{}, but fsdp_version 2 takes true or false there; it is read as the strategy",
          stated(reshard)));
    }
    const bool has_rival = named && !outranks(reshard, *named);
    if (has_rival && (value ? *value != reshards(other) : wanted != other)) {
      warnings_.push_back(fmt::format("{}, but {}; under fsdp_version {} the {} counts",
                                      stated(*named), stated(reshard), is_fsdp2 ? 2 : 1,
                                      is_fsdp2 ? "second" : "first"));
    }
    if (!has_rival || is_fsdp2) put_sharding(wanted, reshard);
  }

  /// FSDP2 says hybrid sharding with the sizes of a mesh. `named` is the strategy as it was given.
  void translate_mesh(const std::optional<Entry>& named) {
    const std::optional<Entry> replicas = entries_.take(kReplicas);
    const std::optional<Entry> shards = entries_.take(kShards);
    const int copies = replicas ? whole_number(*replicas, 1, kMaxProcesses) : 1;
    const int group = shards ? whole_number(*shards, 1, kMaxProcesses) : 1;
    if (copies == 1 && group == 1) return;
    const bool goes_by_replicas =
        !shards ||
        (replicas && (copies > 1 ? !outranks(*shards, *replicas) : outranks(*replicas, *shards)));
    const Entry& source = goes_by_replicas ? *replicas : *shards;

    std::int64_t alike = 1;
    for (const char* name : {"tp_size", "cp_size", "pp_size"}) {
      const Entry* size = entries_.find(name);
      if (size != nullptr) alike *= whole_number(*size, 1, kMaxProcesses);
    }
    const std::int64_t ranks =
        std::int64_t{copies} * group * std::min<std::int64_t>(alike, kMaxProcesses + 1);
    const Entry* count = entries_.find("num_processes");
    if (count != nullptr && count->origin.level == source.origin.level &&
        whole_number(*count, 1, kMaxProcesses) != ranks) {
      fail("{}, but {} and its mesh of {} replicas and {} shards{} needs {}; change one of them",
           stated(*count), stated(source), copies, group,
           alike > 1 ? fmt::format(" of {} model-parallel ranks", alike) : "", ranks);
    }
    entries_.suggest("num_processes", fmt::to_string(ranks), source);
    if (copies > 1 && group > 1) entries_.imply("fsdp_shard_size", shards->text, *shards);
    if (named && outranks(*named, source)) return;
    const Entry* present = entries_.find("fsdp_sharding_strategy");
    const bool reshard = present == nullptr || reshards(sharding_named(*present));
    put_sharding(group == 1 ? Sharding::kNoShard : sharding_with(reshard, copies > 1), source);
  }

  /// Old wizards wrote a size whatever the policy, and Accelerate reads it under one alone.
  void drop_unused_size() {
    const Entry* policy = entries_.find("fsdp_auto_wrap_policy");
    if (policy == nullptr || !policy->may_be_idle || !entries_.is_true("use_fsdp")) return;
    const std::string name = upper_snake(policy->text);
    if (name != "TRANSFORMER_BASED_WRAP" && name != "NO_WRAP") return;
    if (is_overridden({"fsdp_min_num_params"})) return;
    const std::optional<Entry> size = entries_.take("fsdp_min_num_params");
    if (!size) return;
    const auto count =
        settings_of({{"fsdp_min_num_params", {size->text, size->origin}}}).fsdp_min_num_params;
    if (count != 0 && count != kDefaultUnitSize) entries_.set_aside(*size);
  }

  void check_gpu_count() {
    const Entry* ids = entries_.find("gpu_ids");
    const Entry* ranks = entries_.find("num_processes");
    const Entry* machines = entries_.find("num_machines");
    if (ids == nullptr || ranks == nullptr || entries_.is_true("cpu") ||
        is_overridden({"cpu", "backend", "gpu_ids", "num_processes", "num_machines"})) {
      return;
    }
    const auto gpus = std::ssize(settings_of({{"gpu_ids", {ids->text, ids->origin}}}).gpu_ids);
    const int machine_count = machines != nullptr ? whole_number(*machines, 1, kMaxProcesses) : 1;
    if (gpus > 0 && gpus * machine_count < whole_number(*ranks, 1, kMaxProcesses)) {
      warnings_.push_back(fmt::format("{}, but {}, and each rank needs a GPU of its own",
                                      stated(*ranks), stated(*ids)));
    }
  }

  void put_sharding(Sharding sharding, const Entry& source) {
    const Setting& setting = setting_named("fsdp_sharding_strategy");
    entries_.take(setting.name);
    entries_.suggest(setting.name, setting.print({.fsdp_sharding = sharding}), source);
  }

  /// Whether any of them comes from a flag or a variable.
  bool is_overridden(std::initializer_list<const char*> names) const {
    return std::ranges::any_of(names, [&](const char* name) {
      const Entry* entry = entries_.find(name);
      return entry != nullptr && entry->origin.level > Level::kFile;
    });
  }

  Entries entries_;
  Warnings& warnings_;
};

}  // namespace

Translation translate(const Statements& statements, Warnings& warnings) {
  return Translator(merged(statements, warnings), warnings).translate();
}

}  // namespace muster::configuration

#include "configuration/accelerate.h"

#include <algorithm>

#include "configuration/deepspeed.h"
#include "configuration/entries.h"
#include "settings/fail.h"
#include "settings/text.h"

namespace muster::configuration {
namespace {

constexpr int kMostRanks = 65536;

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

/// Rewrites entries until all that have a meaning here bear the names of settings.
class Translator {
 public:
  Translator(const Document& document, Layer above, Notices& notices)
      : entries_(document, notices), above_(std::move(above)), notices_(notices) {}

  Layer file() && {
    rename_file_keys();
    choose_mode();
    const bool uses_fsdp = is_overridden({"use_fsdp"}) ? settings_of(above_, {"use_fsdp"}).use_fsdp
                                                       : is_true("use_fsdp");
    if (uses_fsdp) {
      translate_fsdp(Sharding::kFullShard);
      drop_unused_size();
    } else if (is_overridden({"use_fsdp"}) && is_true("use_fsdp")) {
      // The whole section is moot, and not only its settings that begin with fsdp_.
      for (const char* name : {"fsdp_activation_checkpointing", "fsdp_version",
                               "fsdp_reshard_after_forward", kReplicas, kShards}) {
        entries_.take(name);
      }
    } else {
      entries_.set_aside_section("fsdp_config");
    }
    check_gpu_count();
    return std::move(entries_).finish(notices_);
  }

  Layer flags(const Layer& below) && {
    if (const auto multi_gpu = entries_.take_if_true("multi_gpu")) {
      const std::optional<Entry> backend = entries_.take("backend");
      const std::string named = backend ? lower_snake(backend->text) : "auto";
      if (named != "auto" && named != "nccl") {
        fail("--multi-gpu asks for nccl, but {}; leave one of them out", stated(*backend));
      }
      put("backend", "nccl", *multi_gpu);
      put("use_fsdp", "false", *multi_gpu);
    }
    const std::optional<Entry> asked = entries_.take_if_true("use_deepspeed");
    const Entry* mode = asked ? &*asked : nullptr;
    for (const char* name : {"zero_stage", "deepspeed_config_file", "offload_optimizer_device",
                             "offload_param_device"}) {
      if (mode == nullptr) mode = entries_.find(name);
    }
    if (mode != nullptr) {
      const bool needs_stage = asked && !settings_of(below, {"use_fsdp"}).use_fsdp;
      translate_deepspeed(entries_, Entry(*mode), needs_stage ? std::optional(2) : std::nullopt,
                          notices_);
    }
    const bool changes_part = entries_.find("fsdp_reshard_after_forward") != nullptr ||
                              entries_.find(kReplicas) != nullptr ||
                              entries_.find(kShards) != nullptr;
    translate_fsdp(changes_part ? settings_of(below, {"fsdp_sharding_strategy"}).fsdp_sharding
                                : Sharding::kFullShard);
    return std::move(entries_).finish(notices_);
  }

 private:
  static constexpr const char* kReplicas = "parallelism_config_dp_replicate_size";
  static constexpr const char* kShards = "parallelism_config_dp_shard_size";

  void rename_file_keys() {
    if (const auto cpu = entries_.take_if_true("use_cpu")) put("cpu", "true", *cpu);
    if (const auto fp16 = entries_.take_if_true("fp16")) {
      const Entry* precision = entries_.find("mixed_precision");
      if (precision != nullptr && lower_snake(precision->text) != "fp16" &&
          !is_overridden({"mixed_precision"})) {
        notices_.push_back(
            fmt::format("{}, but {}, which counts", stated(*fp16), stated(*precision)));
      }
      put("mixed_precision", "fp16", *fp16);
    }
    if (has_text("num_processes", "-1")) entries_.take("num_processes");
    // Every file has these. They must not stand in the way of flags that bring more machines.
    if (has_text("num_machines", "1") && is_overridden({"num_machines", "mpirun_hostfile"})) {
      entries_.take("num_machines");
      entries_.take("machine_rank");
    }
  }

  void choose_mode() {
    const std::optional<Entry> type = entries_.take("distributed_type");
    const std::string mode = type ? upper_snake(type->text) : "";
    if (mode == "DEEPSPEED") {
      entries_.set_aside_section("fsdp_config");
      translate_deepspeed(entries_, *type, 2, notices_);
      return;
    }
    if (!type) refuse_sections_without_mode();
    entries_.set_aside_section("deepspeed_config");
    if (!type) return;
    if (mode == "FSDP") {
      put("use_fsdp", "true", *type);
    } else if (mode == "MULTI_GPU") {
      put("backend", "nccl", *type);
    } else if (mode == "MULTI_CPU") {
      put("cpu", "true", *type);
    } else if (mode == "NO" || mode == "FALSE") {
      keep_to_one_process(*type);
    } else {
      refuse_mode(*type, mode);
    }
  }

  void refuse_sections_without_mode() const {
    if (is_overridden({"use_fsdp"}) || entries_.find("use_fsdp") != nullptr) return;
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
      if (count != nullptr && whole_number(*count, 1, kMostRanks) > 1) {
        fail(
            "{}, which means one process, but {}; make that 1, or the type MULTI_CPU, MULTI_GPU "
            "or FSDP",
            stated(type), stated(*count));
      }
    }
    put("num_processes", "1", type);
  }

  void refuse_mode(const Entry& type, const std::string& mode) const {
    const std::string supported = "NO, MULTI_CPU, MULTI_GPU, FSDP and DEEPSPEED";
    static const std::map<std::string, std::string> lacking = {
        {"XLA", "does not run on TPUs"},
        {"TPU", "does not run on TPUs"},
        {"MEGATRON_LM", "has no Megatron-LM"},
        {"TP", "has no tensor parallelism"}};
    if (const auto lack = lacking.find(mode); lack != lacking.end()) {
      fail("{}: Muster {}; it supports {}", stated(type), lack->second, supported);
    }
    for (const char* other : {"MPS", "MULTI_NPU", "MULTI_MLU", "MULTI_SDAA", "MULTI_MUSA",
                              "MULTI_XPU", "MULTI_HPU", "MULTI_NEURON"}) {
      if (mode != other) continue;
      if (settings_of(above_, {"cpu"}).cpu) return;
      fail("{}: Muster runs on CPUs and on NVIDIA's GPUs only; --cpu runs this file on the CPU",
           stated(type));
    }
    fail("{}: Muster supports {}", stated(type), supported);
  }

  /// `base` supplies what the entries leave open.
  void translate_fsdp(Sharding base) {
    if (auto checkpointing = entries_.take("fsdp_activation_checkpointing")) {
      entries_.add("activation_checkpointing", std::move(*checkpointing));
    }
    const std::optional<Entry> version = entries_.take("fsdp_version");
    const bool is_fsdp2 = version && whole_number(*version, 1, 2) == 2;
    const std::optional<Entry> reshard = entries_.take("fsdp_reshard_after_forward");
    if (reshard && !is_overridden({"fsdp_sharding_strategy"})) {
      translate_reshard(*reshard, is_fsdp2, base);
    }
    translate_mesh(base);
  }

  /// FSDP2 has a boolean there, and the wizard's files for FSDP1 have the strategy.
  void translate_reshard(const Entry& reshard, bool is_fsdp2, Sharding base) {
    const Entry* named = entries_.find("fsdp_sharding_strategy");
    const Sharding other = named != nullptr ? sharding_named(*named) : base;
    const std::optional<bool> value = as_boolean(reshard.text);
    const Sharding wanted =
        value ? sharding_with(*value, is_hybrid(other)) : sharding_named(reshard);
    if (!value && is_fsdp2) {
      notices_.push_back(fmt::format(
          "{}, but fsdp_version 2 takes true or false there; it is read as the strategy",
          stated(reshard)));
    }
    if (named != nullptr && (value ? *value != reshards(other) : wanted != other)) {
      notices_.push_back(fmt::format("{}, but {}; under fsdp_version {} the {} counts",
                                     stated(*named), stated(reshard), is_fsdp2 ? 2 : 1,
                                     is_fsdp2 ? "second" : "first"));
    }
    if (named == nullptr || is_fsdp2) put_sharding(wanted, reshard);
  }

  /// FSDP2 says hybrid sharding with the sizes of a mesh.
  void translate_mesh(Sharding base) {
    const std::optional<Entry> replicas = entries_.take(kReplicas);
    const std::optional<Entry> shards = entries_.take(kShards);
    const int copies = replicas ? whole_number(*replicas, 1, kMostRanks) : 1;
    const int group = shards ? whole_number(*shards, 1, kMostRanks) : 1;
    if (copies == 1 && group == 1) return;
    const Entry& source = copies > 1 ? *replicas : *shards;

    if (!is_overridden({"num_processes"})) {
      const std::int64_t ranks = std::int64_t{copies} * group;
      const Entry* count = entries_.find("num_processes");
      if (count != nullptr && whole_number(*count, 1, kMostRanks) != ranks) {
        fail("{}, but {} and its mesh of {} replicas and {} shards needs {}; change one of them",
             stated(*count), stated(source), copies, group, ranks);
      }
      put("num_processes", fmt::to_string(ranks), source);
    }
    if (is_overridden({"fsdp_sharding_strategy"})) {
      if (copies > 1 && group > 1) put("fsdp_shard_size", shards->text, *shards);
      return;
    }
    const Entry* named = entries_.find("fsdp_sharding_strategy");
    const bool reshard = reshards(named != nullptr ? sharding_named(*named) : base);
    put_sharding(group == 1 ? Sharding::kNoShard : sharding_with(reshard, copies > 1), source);
    if (copies > 1 && group > 1) put("fsdp_shard_size", shards->text, *shards);
  }

  /// Old wizards wrote a size whatever the policy, and Accelerate reads it under one alone.
  void drop_unused_size() {
    const Entry* policy = entries_.find("fsdp_auto_wrap_policy");
    if (policy == nullptr || is_overridden({"fsdp_auto_wrap_policy"})) return;
    const std::string name = upper_snake(policy->text);
    if (name != "TRANSFORMER_BASED_WRAP" && name != "NO_WRAP") return;
    const std::optional<Entry> size = entries_.take("fsdp_min_num_params");
    if (!size || is_overridden({"fsdp_min_num_params"})) return;
    const auto count =
        settings_of({{"fsdp_min_num_params", {size->text, size->origin}}}).fsdp_min_num_params;
    if (count != 0 && count != 100'000'000) entries_.set_aside(*size);
  }

  void check_gpu_count() {
    const Entry* ids = entries_.find("gpu_ids");
    const Entry* ranks = entries_.find("num_processes");
    const Entry* machines = entries_.find("num_machines");
    if (ids == nullptr || ranks == nullptr || is_true("cpu") ||
        is_overridden({"cpu", "backend", "gpu_ids", "num_processes", "num_machines"})) {
      return;
    }
    const auto gpus = std::ssize(settings_of({{"gpu_ids", {ids->text, ids->origin}}}).gpu_ids);
    const int machine_count = machines != nullptr ? whole_number(*machines, 1, kMostRanks) : 1;
    if (gpus > 0 && gpus * machine_count < whole_number(*ranks, 1, kMostRanks)) {
      notices_.push_back(fmt::format("{}, but {}, and each rank needs a GPU of its own",
                                     stated(*ranks), stated(*ids)));
    }
  }

  /// Unless that setting has an entry already.
  void put(const std::string& name, std::string text, const Entry& source) {
    entries_.add(name, {.key = name, .text = std::move(text), .origin = source.origin});
  }

  void put_sharding(Sharding sharding, const Entry& source) {
    const Setting& setting = setting_named("fsdp_sharding_strategy");
    entries_.take(setting.name);
    put(setting.name, setting.print({.fsdp_sharding = sharding}), source);
  }

  bool has_text(const std::string& name, std::string_view text) const {
    const Entry* entry = entries_.find(name);
    return entry != nullptr && entry->text == text;
  }

  bool is_true(const std::string& name) const {
    const Entry* entry = entries_.find(name);
    return entry != nullptr && as_boolean(entry->text) == true;
  }

  /// Whether any of them is.
  bool is_overridden(std::initializer_list<const char*> names) const {
    return std::ranges::any_of(names, [&](const char* name) { return above_.contains(name); });
  }

  Entries entries_;
  Layer above_;
  Notices& notices_;
};

}  // namespace

Layer translate_file(const Document& document, const Layer& above, Notices& notices) {
  return Translator(document, above, notices).file();
}

Layer overrides(const Document& flags, const Layer& environment) {
  Notices told_later;
  Layer layer = translate_flags(flags, environment, told_later);
  // These change one side of the strategy, and the file keeps its say in the other.
  std::erase_if(layer, [](const auto& named) {
    const std::string& flag = named.second.origin.name;
    return named.first == "fsdp_sharding_strategy" &&
           (flag.starts_with("--fsdp-reshard") || flag.starts_with("--parallelism"));
  });
  return laid_over(std::move(layer), environment);
}

Layer translate_flags(const Document& flags, const Layer& below, Notices& notices) {
  return Translator(flags, {}, notices).flags(below);
}

}  // namespace muster::configuration

#include "launcher/config/accelerate_keys.h"

#include <algorithm>

#include "base/text.h"

namespace muster::configuration {
namespace {

std::vector<AccelerateKey> make_accelerate_keys() {
  using enum AccelerateKey::Form;
  std::vector<AccelerateKey> keys;
  const auto add = [&](const std::string& section, AccelerateKey::Form form, std::string_view names,
                       std::string_view quiet = "", const std::string& refusal = "") {
    for (const std::string& name : split(names, ' ')) {
      keys.push_back({name, section, form, split(quiet, ' '), refusal});
    }
  };

  // Translated into settings.
  add("", kKey, "distributed_type use_cpu fp16");
  add("", kSwitch, "multi_gpu use_deepspeed");
  add("fsdp_config", kFlag,
      "fsdp_version fsdp_reshard_after_forward fsdp_activation_checkpointing "
      "fsdp_backward_prefetch_policy");
  add("parallelism_config", kFlag,
      "parallelism_config_dp_replicate_size parallelism_config_dp_shard_size "
      "parallelism_config_tp_size parallelism_config_cp_size",
      "1");
  add("deepspeed_config", kFlag,
      "zero_stage offload_optimizer_device offload_param_device deepspeed_config_file");
  add("deepspeed_config", kFlag, "offload_optimizer_nvme_path", "none");

  // Whatever these ask for, Muster always does, or never needs.
  add("", kSwitch, "debug quiet no_python same_network use_parallelism_config", "*");
  add("fsdp_config", kFlag,
      "fsdp_use_orig_params fsdp_sync_module_states fsdp_cpu_ram_efficient_loading", "*");
  add("deepspeed_config", kFlag, "zero3_init_flag", "*");
  add("parallelism_config", kFlag,
      "parallelism_config_cp_backend parallelism_config_cp_comm_strategy "
      "parallelism_config_sp_backend parallelism_config_sp_seq_length "
      "parallelism_config_sp_seq_length_is_variable parallelism_config_sp_attn_implementation",
      "*");

  // These mean nothing here.
  add("", kFlag, "main_training_function", "main");
  add("", kFlag, "rdzv_backend", "static");
  add("", kFlag, "rdzv_conf monitor_interval tee role", "default 0.1");
  add("", kSwitch, "downcast_bf16 tpu_use_sudo");
  add("", kKey, "tpu_name tpu_zone tpu_vm tpu_env tpu_use_cluster commands command_file");
  add("dynamo_config", kFlag, "dynamo_backend dynamo_mode", "default");
  add("dynamo_config", kSwitch,
      "dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation");
  add("ipex_config", kSwitch, "ipex");
  add("mpirun_config", kFlag, "mpirun_ccl");
  add("fp8_config", kFlag, "fp8_backend");
  add("deepspeed_config", kFlag, "deepspeed_multinode_launcher", "standard");
  add("deepspeed_config", kFlag,
      "zero3_save_16bit_model offload_param_nvme_path "
      "deepspeed_hostfile deepspeed_moe_layer_cls_names");

  // These would change the computation, or where it runs.
  const std::string what_it_has =
      "; it has DDP, FSDP, and tensor, context and pipeline parallelism";
  add("", kKey, "compute_environment", "local_machine",
      "Muster runs on your own machines only, which is LOCAL_MACHINE");
  add("", kSwitch, "tpu tpu_cluster", "", "Muster does not run on TPUs");
  add("", kSwitch, "use_megatron_lm", "", "Muster has no Megatron-LM" + what_it_has);
  add("", kSwitch, "module", "", "give the whole command, as in muster launch python -m NAME");
  add("deepspeed_config", kFlag, "deepspeed_exclusion_filter deepspeed_inclusion_filter", "none",
      "choose the machines with --mpirun-hostfile and their GPUs with --gpu-ids, and remove this");
  add("parallelism_config", kFlag, "parallelism_config_sp_size", "1",
      "Muster has no Ulysses sequence parallelism; --cp-size divides sequences too");
  return keys;
}

}  // namespace

bool AccelerateKey::asks_for_nothing(std::string_view text) const {
  return as_boolean(text) == false || std::ranges::any_of(quiet, [&](const std::string& word) {
           return word == "*" || word == lower_snake(text);
         });
}

const std::vector<AccelerateKey>& accelerate_keys() {
  static const std::vector<AccelerateKey> keys = make_accelerate_keys();
  return keys;
}

const AccelerateKey* find_accelerate_key(std::string_view name) {
  const auto found = std::ranges::find(accelerate_keys(), name, &AccelerateKey::name);
  return found == accelerate_keys().end() ? nullptr : &*found;
}

bool changes_result(std::string_view name) {
  for (const char* known :
       {"mixed_precision", "fp16", "num_processes", "num_machines", "distributed_type",
        "deepspeed_config_file", "tp_size", "parallelism_config_tp_size", "cp_size",
        "parallelism_config_cp_size", "pp_size", "optimizer_state_dtype"}) {
    if (name == known) return true;
  }
  if (const AccelerateKey* key = find_accelerate_key(name)) return !key->refusal.empty();
  return name.starts_with("gradient_");
}

}  // namespace muster::configuration

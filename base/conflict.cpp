#include "base/conflict.h"

#include <fmt/format.h>

#include "base/table.h"

namespace muster {

std::string Conflict::describe(const std::string& setting_as, const std::string& other_as) const {
  return fmt::format(fmt::runtime(problem), setting_as, other_as);
}

std::optional<Conflict> first_conflict(const Settings& settings) {
  const std::string drop_either = "leave one of them out";
  const std::string add_or_drop = "add that, or leave this out";
  if (settings.cpu && settings.backend == Backend::kNccl) {
    return Conflict{"backend", "cpu", "{0} asks for nccl on GPUs, but {1} was given too",
                    drop_either, false};
  }
  if (!settings.gpu_ids.empty() && !settings.may_use_gpus()) {
    return Conflict{"gpu_ids", settings.cpu ? "cpu" : "backend",
                    "{0} has no effect on CPUs, which {1} asks for", drop_either};
  }
  if (settings.is_elastic() &&
      (settings.backend == Backend::kMpi || !settings.mpirun_hostfile.empty())) {
    return Conflict{"num_machines",
                    settings.mpirun_hostfile.empty() ? "backend" : "mpirun_hostfile",
                    "{0} asks for an elastic job, but {1} for MPI, whose ranks are fixed",
                    "run muster launch on each machine instead", false};
  }
  for (const char* name : {"rdzv_dir", "heartbeat_timeout"}) {
    if (!settings.is_elastic() && !setting_named(name).is_default(settings)) {
      return Conflict{name, "num_machines", "{0} has no effect unless {1} is MIN:MAX", add_or_drop};
    }
  }
  for (const Setting& setting : setting_table()) {
    if (!settings.use_fsdp && setting.name.starts_with("fsdp_") && !setting.is_default(settings)) {
      return Conflict{setting.name, "use_fsdp", "{0} has no effect without {1}", add_or_drop};
    }
  }
  if (settings.fsdp_shard_size && !settings.is_hybrid()) {
    return Conflict{"fsdp_shard_size", "fsdp_sharding_strategy",
                    "{0} has no effect unless {1} is HYBRID_SHARD or HYBRID_SHARD_ZERO2",
                    add_or_drop};
  }
  for (const auto& [name, is_in_the_way] :
       {std::pair("gradient_clipping", settings.gradient_clipping > 0),
        {"gradient_accumulation_steps", settings.gradient_accumulation_steps > 1},
        {"mixed_precision", settings.mixed_precision == Precision::kFp16},
        {"pp_size", settings.pp_size > 1},
        {"tp_size", settings.tp_size > 1}}) {
    if (settings.fsdp_step_in_backward && is_in_the_way) {
      return Conflict{"fsdp_step_in_backward", name,
                      "{0} has no effect with {1}, under which a step waits for all gradients",
                      drop_either};
    }
  }
  const WrapPolicy policy = settings.fsdp_wrap_policy;
  if (!settings.fsdp_wrap_classes.empty() &&
      (policy == WrapPolicy::kBySize || policy == WrapPolicy::kNone)) {
    return Conflict{"fsdp_transformer_layer_cls_to_wrap", "fsdp_auto_wrap_policy",
                    "{0} has no effect unless {1} is TRANSFORMER_BASED_WRAP or AUTO", drop_either};
  }
  if (settings.fsdp_min_num_params && policy == WrapPolicy::kNone) {
    return Conflict{"fsdp_min_num_params", "fsdp_auto_wrap_policy",
                    "{0} has no effect while {1} is NO_WRAP", drop_either};
  }
  return std::nullopt;
}

}  // namespace muster

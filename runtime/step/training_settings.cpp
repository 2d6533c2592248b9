#include "runtime/step/training_settings.h"

#include <array>

#include "base/fail.h"
#include "core/text.h"

namespace muster::detail {
namespace {

/// In the order of `ReduceDtype`.
constexpr std::array<std::optional<at::ScalarType>, 4> kReduceTypes = {std::nullopt, at::kFloat,
                                                                       at::kHalf, at::kBFloat16};

std::optional<at::ScalarType> reduce_type(const Settings& settings) {
  return kReduceTypes.at(static_cast<std::size_t>(settings.gradient_reduce_dtype));
}

ReduceDtype reduce_setting(at::ScalarType dtype) {
  const auto* const found = std::ranges::find(kReduceTypes, dtype);
  if (found == kReduceTypes.end()) {
    fail("gradient_reduce_dtype is {}; choose float32, float16 or bfloat16",
         core::dtype_text(dtype));
  }
  return static_cast<ReduceDtype>(found - kReduceTypes.begin());
}

}  // namespace

Settings settings_with(Job& job, const AcceleratorOptions& options) {
  Settings settings = job.settings;
  const auto prefer = [&]<typename Value>(Value Settings::* field, Value value, const char* name) {
    if (settings.*field != value && settings.*field != Settings().*field &&
        job.membership.rank == 0) {
      core::warn(
          fmt::format("the program sets {} itself, so the launcher's setting has no effect", name));
    }
    settings.*field = value;
  };
  if (options.mixed_precision) {
    prefer(&Settings::mixed_precision, static_cast<Precision>(*options.mixed_precision),
           "mixed_precision");
  }
  if (options.gradient_reduce_dtype) {
    prefer(&Settings::gradient_reduce_dtype, reduce_setting(*options.gradient_reduce_dtype),
           "gradient_reduce_dtype");
  }
  if (options.tp_size) prefer(&Settings::tp_size, *options.tp_size, "tp_size");
  if (options.cp_size) prefer(&Settings::cp_size, *options.cp_size, "cp_size");
  if (options.pp_size) prefer(&Settings::pp_size, *options.pp_size, "pp_size");
  job.set_mesh(settings);
  if (options.gradient_accumulation_steps) {
    prefer(&Settings::gradient_accumulation_steps, *options.gradient_accumulation_steps,
           "gradient_accumulation_steps");
  }
  return settings;
}

std::vector<std::string> describe_training(const Settings& settings, const Job& job) {
  const auto type_text = [](std::optional<at::ScalarType> dtype) {
    return dtype ? core::dtype_text(*dtype) : "the weights' type";
  };
  return {"computation in " + type_text(compute_type(settings)),
          "reduction in " + type_text(reduce_type(settings)),
          fmt::format("{} accumulation steps", settings.gradient_accumulation_steps),
          fmt::format("clipping to {}", settings.gradient_clipping),
          fmt::format("optimizer state in {}",
                      type_text(settings.optimizer_state_dtype == StateDtype::kBf16
                                    ? std::optional(at::kBFloat16)
                                    : std::nullopt)),
          fmt::format("shard groups of {}", job.default_shard_size(settings)),
          fmt::format("pp_size = {}, cp_size = {}, tp_size = {}", settings.pp_size,
                      settings.cp_size, settings.tp_size)};
}

std::optional<at::ScalarType> compute_type(const Settings& settings) {
  if (settings.mixed_precision == Precision::kNo) return std::nullopt;
  return settings.mixed_precision == Precision::kFp16 ? at::kHalf : at::kBFloat16;
}

ddp::Options ddp_options(const Settings& settings) {
  return {.bucket_bytes = static_cast<std::size_t>(settings.ddp_bucket_cap_mib * (1 << 20)),
          .reduce_dtype = reduce_type(settings)};
}

int shard_size(const Settings& settings, const Job& job, const ParallelPlan& plan) {
  if (!plan.dp_shard_size) return job.default_shard_size(settings);
  const int ranks = job.data_parallel().size();
  const int size = *plan.dp_shard_size == ParallelPlan::kAllRanks ? ranks : *plan.dp_shard_size;
  if (size < 1 || ranks % size != 0) {
    fail(
        "the plan's dp_shard_size is {}, which does not divide the {} data-parallel ranks; give 1 "
        "for DDP, or ParallelPlan::kAllRanks for FSDP",
        size, ranks);
  }
  return size;
}

std::optional<fsdp::Options> fsdp_options(const Settings& settings, const Job& job,
                                          const ParallelPlan& plan) {
  const bool offloads = settings.fsdp_offload_params && !job.world->device().is_cpu();
  const Sharding sharding = settings.fsdp_sharding;
  const bool shards = plan.dp_shard_size
                          ? *plan.dp_shard_size != 1
                          : settings.use_fsdp && (sharding != Sharding::kNoShard || offloads);
  if (!shards) return std::nullopt;
  return fsdp::Options{.keeps_units_unsharded = sharding == Sharding::kShardGradOp ||
                                                sharding == Sharding::kHybridShardZero2,
                       .offloads = offloads,
                       .shares_memory = settings.fsdp_shared_memory,
                       .forward_prefetch = settings.fsdp_forward_prefetch,
                       .backward_prefetch = settings.fsdp_backward_prefetch,
                       .compute_dtype = compute_type(settings),
                       .reduce_dtype = reduce_type(settings)};
}

}  // namespace muster::detail

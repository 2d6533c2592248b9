#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace muster {

/// The settings that the planner chooses where they are not given.
inline constexpr std::array<std::string_view, 11> kPlannedSettings = {
    "pp_size",
    "pp_microbatches",
    "cp_size",
    "tp_size",
    "use_fsdp",
    "fsdp_sharding_strategy",
    "fsdp_offload_params",
    "fsdp_step_in_backward",
    "activation_checkpointing",
    "optimizer_state_dir",
    "gradient_accumulation_steps"};

/// Of a pipeline: the most that a launch takes, and how many each stage has by default.
inline constexpr int kMaxMicrobatches = 4096;
inline constexpr int kMicrobatchesPerStage = 4;

inline bool is_planned(std::string_view name) {
  return std::ranges::find(kPlannedSettings, name) != kPlannedSettings.end();
}

}  // namespace muster

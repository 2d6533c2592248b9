#pragma once

#include <muster/module_ref.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

// Low-rank adapters for an unchanged model. A linear layer with the weight W then computes as if
// that were W + (alpha / rank) * B * A, where A and B are its new parameters `lora_A` and `lora_B`.
// Add them before the model is prepared or dispatched, and before its optimizer is made.
namespace muster {

/// Fill it by field name. Releases may add fields.
struct LoraOptions {
  /// The rows of A.
  std::int64_t rank = 8;
  /// Empty: the rank.
  std::optional<double> alpha{};
  /// On the adapters' input, while their layer trains.
  double dropout = 0;
  /// Layers by the end of their path, as in `q_proj` or `attn.c_proj`, or by a shell pattern for
  /// all of it. Empty: all linear layers but a language model's head.
  std::vector<std::string> targets{};
  /// For PEFT's config: the name of the model on the hub, or its folder.
  std::string base_model{};
  /// For PEFT's config, as in `CAUSAL_LM`.
  std::string task_type{};
};

/// On all ranks alike. Gives layers new adapters, which change nothing yet, and freezes all other
/// parameters. Returns the paths of those layers.
std::vector<std::string> add_lora(ModuleRef model, const LoraOptions& options = {});

/// On all ranks alike. The same with the adapters in a folder from PEFT or from
/// `Accelerator::save_lora`.
std::vector<std::string> load_lora(ModuleRef model, const std::filesystem::path& folder);

}  // namespace muster

#pragma once

#include <muster/lora.h>
#include <muster/tensor_file.h>

#include <nlohmann/json_fwd.hpp>

// PEFT's folder for a LoRA adapter.
namespace muster::core {

/// What follows a layer's path in the names of its adapter's parameters.
inline constexpr const char* kLoraDown = "lora_A";
inline constexpr const char* kLoraUp = "lora_B";

struct PeftLayer {
  at::Tensor down;
  at::Tensor up;
  double alpha = 0;
  bool is_transposed = false;
};

struct PeftAdapter {
  /// Only the dropout, the base model and the task count.
  LoraOptions options;
  /// By path.
  std::map<std::string, PeftLayer> layers;
};

/// Refuses the variants of LoRA that compute something else. It leaves `is_transposed` alone.
PeftAdapter read_peft(const std::filesystem::path& folder);

/// It reads only the shapes of the tensors.
nlohmann::json peft_config(const PeftAdapter& adapter);
/// Throws if the folder has a whole model, which Transformers would load with the adapter.
void require_room_for_adapter(const std::filesystem::path& folder);
/// The parameters have their names in the model.
void write_peft(const std::filesystem::path& folder, const nlohmann::json& config,
                const TensorMap& parameters);

}  // namespace muster::core

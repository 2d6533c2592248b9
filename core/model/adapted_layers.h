#pragma once

#include "core/io/peft.h"
#include "core/model/named_tensors.h"
#include "core/tensor/adapter.h"

namespace muster::core {

/// A layer with a LoRA adapter, among a model's tensors.
struct AdaptedLayer {
  std::string path;
  Adapter adapter;
  const ModelTensor* down = nullptr;
  const ModelTensor* up = nullptr;
};

std::vector<AdaptedLayer> adapted_layers(const NamedTensors& model);
/// There must be some.
nlohmann::json peft_config(const std::vector<AdaptedLayer>& layers);

}  // namespace muster::core

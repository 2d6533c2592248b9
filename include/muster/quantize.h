#pragma once

#include <muster/module_ref.h>

#include <cstdint>
#include <string>
#include <vector>

// Frozen weights in a quarter or a sixth of their float32 memory, for an unchanged model.
namespace muster {

/// How a weight is stored.
enum class Quantization : std::uint8_t {
  kInt8,  ///< With a scale for each output.
  kInt4,  ///< With a scale for each input, and a scale and a zero for each 32 weights.
};

/// Fill it by field name. Releases may add fields.
struct QuantizeOptions {
  /// How the weights are stored.
  Quantization type = Quantization::kInt8;
  /// Layers to leave as they are, as shell patterns for their paths (`*.router`).
  std::vector<std::string> keep{};
};

/// On all ranks alike. Quantises and freezes the weights of the model's linear layers, but for a
/// language model's head. Call it before the model is prepared, dispatched or given a device map.
/// Weights that are still empty are quantised as they load, one at a time. They keep their shape
/// and type for every operator. Returns their names.
std::vector<std::string> quantize(ModuleRef model, const QuantizeOptions& options = {});

}  // namespace muster

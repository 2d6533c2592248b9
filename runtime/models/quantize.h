#pragma once

#include <torch/nn/module.h>

#include "core/quant/packing.h"

namespace muster::detail {

struct QuantizableWeight {
  std::string name;
  at::Tensor weight;
  core::Packing packing;
};

/// Those that `quantize` takes.
std::vector<QuantizableWeight> quantizable_weights(const torch::nn::Module& model,
                                                   const QuantizeOptions& options);

}  // namespace muster::detail

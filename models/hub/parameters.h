#pragma once

#include <muster/module_ref.h>

#include <vector>

// A model's parameters, whether it is a `torch::nn` module or TorchScript. A tied one comes once.
namespace muster::hub {

std::vector<at::Tensor> parameters_of(ModuleRef model);
std::vector<at::Tensor> buffers_of(ModuleRef model);

/// As the statistics of a batch norm that has trained on one row.
bool has_nan_buffer(ModuleRef model);

/// The matrices of the layers in its numbered blocks. An embedding is no layer.
std::vector<at::Tensor> matrices_of_blocks(ModuleRef model);

}  // namespace muster::hub

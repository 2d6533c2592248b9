#include "models/hub/parameters.h"

#include <algorithm>
#include <set>

#include "core/model/named_tensors.h"

namespace muster::hub {

std::vector<at::Tensor> parameters_of(ModuleRef model) {
  const core::NamedTensors named(model);
  std::vector<at::Tensor> parameters = named.parameters;
  for (const core::ModelTensor& entry : named.tensors) {
    if (!entry.quantized.defined()) continue;
    const auto is_packed = [&](const at::Tensor& one) { return one.is_same(entry.tensor); };
    *std::ranges::find_if(parameters, is_packed) = entry.quantized;
  }
  return parameters;
}

std::vector<at::Tensor> buffers_of(ModuleRef model) {
  const core::NamedTensors named(model);
  std::vector<at::Tensor> buffers;
  for (const core::ModelTensor& entry : named.tensors) {
    if (!entry.is_parameter) buffers.push_back(entry.tensor);
  }
  return buffers;
}

bool has_nan_buffer(ModuleRef model) {
  return std::ranges::any_of(buffers_of(model), [](const at::Tensor& buffer) {
    return buffer.isnan().any().item<bool>();
  });
}

std::vector<at::Tensor> matrices_of_blocks(ModuleRef model) {
  const core::ModuleTree tree(model);
  std::vector<at::Tensor> matrices;
  std::set<const void*> seen;
  for (const core::ModuleTree* module : tree.modules()) {
    const bool is_in_block = module->path.find_first_of("0123456789") != std::string::npos;
    if (!is_in_block || module->class_name == "Embedding") continue;
    for (const auto& [path, tensor] : module->parameters) {
      if (tensor.dim() == 2 && seen.insert(tensor.unsafeGetTensorImpl()).second) {
        matrices.push_back(tensor);
      }
    }
  }
  return matrices;
}

}  // namespace muster::hub

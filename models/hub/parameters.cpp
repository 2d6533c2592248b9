#include "models/hub/parameters.h"

#include <algorithm>
#include <set>

#include "core/model/named_tensors.h"

namespace muster::hub {

std::vector<at::Tensor> parameters_of(ModuleRef model) {
  return core::NamedTensors(model).parameters;
}

bool has_nan_buffer(ModuleRef model) {
  return std::ranges::any_of(core::NamedTensors(model).tensors, [](const core::ModelTensor& entry) {
    return !entry.is_parameter && entry.tensor.isnan().any().item<bool>();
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

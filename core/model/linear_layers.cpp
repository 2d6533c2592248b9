#include "core/model/linear_layers.h"

#include <map>
#include <set>

#include "core/model/module_tree.h"
#include "core/tensor/tie_weights.h"

namespace muster::core {

LinearLayers linear_layers(const torch::nn::Module& model) {
  adopt_assigned_ties(model);
  std::map<const void*, std::set<const void*>> holders;
  LinearLayers layers;
  std::vector<at::Tensor> embeddings;
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    const auto own = item.value()->named_parameters(/*recurse=*/false);
    const at::Tensor* weight = own.find("weight");
    if (weight == nullptr || weight->dim() != 2) continue;
    const bool is_new = holders[weight->unsafeGetTensorImpl()].insert(item.value().get()).second;
    const std::string name = plain_class_name(item.value()->name());
    if (name.find("Embed") != std::string::npos) embeddings.push_back(*weight);
    if (!is_new || name.find("Embed") != std::string::npos ||
        name.find("Norm") != std::string::npos) {
      continue;
    }
    const at::Tensor* bias = own.find("bias");
    // GPT-2's layers have their weights transposed.
    const bool is_transposed =
        name == "Conv1D" || (bias != nullptr && bias->numel() != weight->size(0));
    layers.emplace_back(item.key(), LinearLayer{item.value(), *weight, is_transposed,
                                                item.key().ends_with("lm_head")});
  }
  for (auto& [path, layer] : layers) {
    layer.is_tied = holders.at(layer.weight.unsafeGetTensorImpl()).size() > 1;
  }
  // A head by another name has a row for each word.
  for (const at::Tensor& embedding : embeddings) {
    if (layers.empty() || embedding.sizes() != layers.back().second.weight.sizes()) continue;
    layers.back().second.is_head = true;
  }
  return layers;
}

}  // namespace muster::core

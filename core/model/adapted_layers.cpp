#include "core/model/adapted_layers.h"

#include <nlohmann/json.hpp>
#include <unordered_map>

namespace muster::core {

std::vector<AdaptedLayer> adapted_layers(const NamedTensors& model) {
  std::unordered_map<const void*, const ModelTensor*> entries;
  for (const ModelTensor& entry : model.tensors) {
    entries[entry.tensor.unsafeGetTensorImpl()] = &entry;
  }
  std::vector<AdaptedLayer> layers;
  for (const at::Tensor& parameter : model.parameters) {
    const ModelTensor* entry = entries[parameter.unsafeGetTensorImpl()];
    const std::optional<Adapter> adapter =
        adapter_of(entry != nullptr ? entry->shown() : parameter);
    const ModelTensor* down = adapter ? entries[adapter->down.unsafeGetTensorImpl()] : nullptr;
    // A tied weight may be adapted in another model.
    if (down == nullptr) continue;
    const std::size_t dot = down->name().rfind('.');
    layers.push_back({dot == std::string::npos ? "" : down->name().substr(0, dot), *adapter, down,
                      entries.at(adapter->up.unsafeGetTensorImpl())});
  }
  return layers;
}

nlohmann::json peft_config(const std::vector<AdaptedLayer>& layers) {
  PeftAdapter all{*layers.at(0).adapter.options, {}};
  for (const auto& [path, adapter, down, up] : layers) {
    all.layers[path] = {adapter.down, adapter.up, adapter.alpha, adapter.is_transposed};
  }
  return peft_config(all);
}

}  // namespace muster::core

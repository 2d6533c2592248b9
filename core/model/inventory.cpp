#include "core/model/inventory.h"

#include <torch/nn/module.h>

#include <map>
#include <set>
#include <tuple>

#include "core/text.h"
#include "settings/fail.h"

namespace muster::core {

Inventory::Inventory(const torch::nn::Module& model) {
  using Sizes = std::vector<std::int64_t>;
  using Place = std::tuple<const void*, std::int64_t, Sizes, Sizes, at::ScalarType>;
  std::map<Place, std::size_t> index_of;
  const auto add = [&](const std::string& name, const at::Tensor& tensor, bool is_parameter) {
    if (tensor.is_meta() || tensor.layout() != at::kStrided || tensor.is_quantized()) {
      fail(
          "'{}' is a {}, but Muster works on dense tensors. For a model without memory, use "
          "muster::init_empty_weights",
          name, tensor.toString());
    }
    const Place place{tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(),
                      tensor.sizes().vec(), tensor.strides().vec(), tensor.scalar_type()};
    const auto [entry, is_new] = index_of.emplace(place, tensors.size());
    if (is_new) {
      tensors.push_back({.index = entry->second, .tensor = tensor, .is_parameter = is_parameter});
    }
    ModelTensor& found = tensors[entry->second];
    found.names.push_back(name);
    if (!found.tensor.is_same(tensor)) found.twins.push_back(tensor);
  };

  std::set<const void*> seen;
  for (const auto& item : model.named_parameters()) {
    add(item.key(), item.value(), true);
    if (seen.insert(item.value().unsafeGetTensorImpl()).second) parameters.push_back(item.value());
  }
  for (const auto& item : model.named_buffers()) add(item.key(), item.value(), false);
}

std::vector<std::string> Inventory::describe() const {
  std::vector<std::string> lines;
  lines.reserve(tensors.size());
  for (const ModelTensor& entry : tensors) {
    lines.push_back(
        fmt::format("{} {} {}{}", entry.name(), dtype_text(entry.tensor.scalar_type()),
                    shape_text(entry.tensor.sizes()),
                    entry.is_parameter && !entry.tensor.requires_grad() ? " frozen" : ""));
  }
  return lines;
}

}  // namespace muster::core

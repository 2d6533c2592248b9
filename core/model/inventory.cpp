#include "core/model/inventory.h"

#include <map>
#include <set>
#include <tuple>

#include "core/text.h"
#include "settings/fail.h"

namespace muster::core {
namespace {

[[noreturn]] void refuse_kind(const std::string& name, const at::Tensor& tensor) {
  fail(
      "'{}' is a {}, but Muster works on dense tensors. For a model without memory, use "
      "muster::init_empty_weights",
      name, tensor.toString());
}

}  // namespace

Inventory::Inventory(const ModuleOrScript& model) : Inventory(ModuleTree(model)) {
  for (const ModelTensor& entry : tensors) {
    if (entry.tensor.is_meta()) refuse_kind(entry.name(), entry.tensor);
  }
}

Inventory::Inventory(const ModuleTree& tree) {
  using Sizes = std::vector<std::int64_t>;
  using Layout = std::tuple<const void*, std::int64_t, Sizes, Sizes, at::ScalarType>;
  std::map<Layout, std::size_t> index_of;
  const auto add = [&](const std::string& name, const at::Tensor& tensor, bool is_parameter) {
    if (tensor.layout() != at::kStrided || tensor.is_quantized()) refuse_kind(name, tensor);
    const Layout layout{tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(),
                        tensor.sizes().vec(), tensor.strides().vec(), tensor.scalar_type()};
    const auto [entry, is_new] = index_of.emplace(layout, tensors.size());
    if (is_new) {
      tensors.push_back({.index = entry->second, .tensor = tensor, .is_parameter = is_parameter});
      tensors.back().first_shape = tensor.sizes().vec();
    }
    ModelTensor& found = tensors[entry->second];
    found.names.push_back(name);
    if (!found.tensor.is_same(tensor)) found.twins.push_back(tensor);
  };

  std::set<const void*> seen;
  const std::vector<const ModuleTree*> modules = tree.modules();
  for (const ModuleTree* module : modules) {
    for (const auto& [path, tensor] : module->parameters) {
      add(path, tensor, true);
      if (seen.insert(tensor.unsafeGetTensorImpl()).second) parameters.push_back(tensor);
    }
  }
  for (const ModuleTree* module : modules) {
    for (const auto& [path, tensor] : module->buffers) add(path, tensor, false);
  }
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

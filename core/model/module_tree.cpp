#include "core/model/module_tree.h"

#include <c10/util/Type.h>

#include <torch/csrc/jit/api/module.h>
#include <algorithm>
#include <utility>

namespace muster::core {

ModuleTree::ModuleTree(ModuleRef model, std::string root_path) : path(std::move(root_path)) {
  const auto below = [&](const std::string& name) {
    return path.empty() ? name : path + "." + name;
  };
  if (const torch::jit::Module* script = model.script()) {
    class_name = plain_class_name(script->type()->name()->name());
    for (const auto& item : script->named_parameters(/*recurse=*/false)) {
      parameters.push_back({below(item.name), item.value});
    }
    for (const auto& item : script->named_buffers(/*recurse=*/false)) {
      buffers.push_back({below(item.name), item.value});
    }
    for (const auto& item : script->named_children()) {
      children.emplace_back(item.value, below(item.name));
    }
    return;
  }
  const torch::nn::Module& module = model.get();
  class_name = plain_class_name(module.name());
  has_unseen_members = !c10::demangle(typeid(module).name()).starts_with("torch::nn::");
  for (const auto& item : module.named_parameters(/*recurse=*/false)) {
    parameters.push_back({below(item.key()), item.value()});
  }
  for (const auto& item : module.named_buffers(/*recurse=*/false)) {
    buffers.push_back({below(item.key()), item.value()});
  }
  for (const auto& item : module.named_children()) {
    children.emplace_back(item.value(), below(item.key()));
  }
}

std::vector<const ModuleTree*> ModuleTree::modules() const {
  std::vector<const ModuleTree*> all{this};
  for (const ModuleTree& child : children) {
    const std::vector<const ModuleTree*> below = child.modules();
    all.insert(all.end(), below.begin(), below.end());
  }
  return all;
}

std::string plain_class_name(std::string name) {
  name.erase(std::min(name.find('<'), name.size()));
  if (const auto last = name.find_last_of(":."); last != std::string::npos) name.erase(0, last + 1);
  if (name.ends_with("Impl") && name != "Impl") name.erase(name.size() - 4);
  return name;
}

}  // namespace muster::core

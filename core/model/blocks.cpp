#include "core/model/blocks.h"

#include <unordered_set>

namespace muster::core {
namespace {

std::uint64_t bytes_below(const ModuleTree& root) {
  std::unordered_set<const void*> seen;
  std::uint64_t bytes = 0;
  for (const ModuleTree* module : root.modules()) {
    for (const auto* members : {&module->parameters, &module->buffers}) {
      for (const auto& [path, tensor] : *members) {
        if (!tensor.defined() || !seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
        bytes += tensor.numel() * tensor.element_size();
      }
    }
  }
  return bytes;
}

ClassNames repeated_in(const ModuleTree& module) {
  // They say nothing of what is in them.
  static const ClassNames containers = {"Module", "ModuleDict", "ModuleList", "Sequential"};
  ClassNames seen;
  ClassNames repeated;
  for (const ModuleTree& child : module.children) {
    if (child.children.empty() || containers.contains(child.class_name)) continue;
    if (bytes_below(child) > 0 && !seen.insert(child.class_name).second) {
      repeated.insert(child.class_name);
    }
  }
  return repeated;
}

/// Returns whether `module` has any repeated blocks.
bool find_stages(const ModuleTree& module, std::uint64_t total, ClassNames& stages) {
  bool has_blocks = !repeated_in(module).empty();
  for (const ModuleTree& child : module.children) has_blocks |= find_stages(child, total, stages);
  if (has_blocks && is_stage_sized(bytes_below(module), total)) stages.insert(module.class_name);
  return has_blocks;
}

void find_blocks(const ModuleTree& module, const ClassNames& stages, ClassNames& blocks) {
  for (const std::string& name : repeated_in(module)) {
    if (!stages.contains(name)) blocks.insert(name);
  }
  for (const ModuleTree& child : module.children) {
    if (!blocks.contains(child.class_name)) find_blocks(child, stages, blocks);
  }
}

}  // namespace

ClassNames repeated_blocks(const ModuleTree& model) {
  ClassNames stages;
  find_stages(model, bytes_below(model), stages);
  ClassNames blocks;
  find_blocks(model, stages, blocks);
  return blocks;
}

}  // namespace muster::core

#include "runtime/models/torchscript.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>

#include "base/fail.h"
#include "core/model/module_tree.h"

namespace muster::detail {
namespace {

std::shared_ptr<torch::nn::Module> mirror_of(const core::ModuleTree& tree) {
  const auto name_in_parent = [](const std::string& path) {
    return path.substr(path.rfind('.') + 1);
  };
  auto module = std::make_shared<torch::nn::Module>(tree.class_name);
  for (const auto& [path, tensor] : tree.parameters) {
    module->register_parameter(name_in_parent(path), tensor, tensor.requires_grad());
  }
  for (const auto& [path, tensor] : tree.buffers) {
    module->register_buffer(name_in_parent(path), tensor);
  }
  for (const core::ModuleTree& child : tree.children) {
    module->register_module(name_in_parent(child.path), mirror_of(child));
  }
  return module;
}

/// The ranks would go on sharing the old tensor, and checkpoints would have that. After `+=`, the
/// tensor that is assigned is the old one.
void refuse_new_buffers(const torch::jit::Block& block) {
  for (const torch::jit::Node* node : block.nodes()) {
    for (const torch::jit::Block* inner : node->blocks()) refuse_new_buffers(*inner);
    if (node->kind() != c10::prim::SetAttr) continue;
    const auto owner = node->input(0)->type()->cast<c10::ClassType>();
    const std::string& name = node->s(c10::attr::name);
    if (!owner || !owner->is_module() || !owner->hasAttribute(name)) continue;
    const std::size_t slot = owner->getAttributeSlot(name);
    const c10::FunctionSchema* producer = node->input(1)->node()->maybeSchema();
    if (!(owner->is_buffer(slot) || owner->is_parameter(slot)) ||
        (producer != nullptr && producer->is_mutable())) {
      continue;
    }
    fail(
        "the TorchScript class {} assigns a new tensor to its '{}', which checkpoints and the "
        "other ranks would miss; change it in place, as with copy_(), or use torch.export",
        core::plain_class_name(owner->name()->name()), name);
  }
}

}  // namespace

std::shared_ptr<torch::nn::Module> mirror_of(const torch::jit::Module& script) {
  return mirror_of(core::ModuleTree(script));
}

void keep_kernels_unfused(const torch::jit::Module& script) {
  for (const torch::jit::Module& module : script.modules()) {
    for (const torch::jit::Method& method : module.get_methods()) {
      torch::jit::GraphFunction& function = torch::jit::toGraphFunction(method.function());
      function._set_initial_executor_execution_mode(torch::jit::ExecutorExecutionMode::SIMPLE);
      function._set_ignore_amp(true);
    }
  }
}

void make_trainable(const torch::jit::Module& script, c10::Device device) {
  keep_kernels_unfused(script);
  for (torch::jit::Module module : script.modules()) {
    for (const torch::jit::Method& method : module.get_methods()) {
      refuse_new_buffers(*method.graph()->block());
    }
    const c10::ClassType& type = *module.type();
    for (std::size_t slot = 0; slot < type.numAttributes(); ++slot) {
      const c10::IValue& value = module._ivalue()->getSlot(slot);
      if (value.isTensor() && value.toTensor().defined() && !type.is_parameter(slot) &&
          !type.is_buffer(slot)) {
        module._ivalue()->setSlot(slot, value.toTensor().to(device));
      }
    }
  }
}

}  // namespace muster::detail

#pragma once

#include <muster/module_ref.h>
#include <torch/csrc/jit/api/module.h>

#include <concepts>
#include <optional>

namespace muster {

/// Lets a function take a `torch::nn` module in any of its forms, or a TorchScript module.
class ModuleOrScript {
 public:
  /// From a `torch::nn` module, in any of its forms.
  template <typename Module>
    requires std::constructible_from<ModuleRef, const Module&>
  ModuleOrScript(const Module& module) : module_(&ModuleRef(module).get()) {}

  /// From a TorchScript module.
  ModuleOrScript(const torch::jit::Module& script) : script_(script) {}

  /// Null for a TorchScript module.
  const torch::nn::Module* module() const { return module_; }
  /// Null for a `torch::nn` module.
  const torch::jit::Module* script() const { return script_ ? &*script_ : nullptr; }

 private:
  const torch::nn::Module* module_ = nullptr;
  std::optional<torch::jit::Module> script_;
};

}  // namespace muster

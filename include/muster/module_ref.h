#pragma once

#include <muster/error.h>
#include <torch/nn/module.h>

#include <concepts>

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace muster {

/// Lets a function take a module in any of LibTorch's forms: itself, its holder, a pointer, or
/// TorchScript. It does not own the module.
class ModuleRef {
 public:
  /// From the module itself.
  ModuleRef(const torch::nn::Module& module) : module_(&module) {}

  /// From its holder, or any pointer to it.
  template <typename Pointer>
    requires requires(const Pointer& pointer) {
      { *pointer } -> std::convertible_to<const torch::nn::Module&>;
    }
  ModuleRef(const Pointer& pointer) : module_(&*pointer) {}

  /// From a TorchScript module.
  ModuleRef(const torch::jit::Module& script) : script_(&script) {}

  /// The `torch::nn` module. Throws for a TorchScript one.
  const torch::nn::Module& get() const {
    if (module_ != nullptr) return *module_;
    throw Error("this call takes a torch::nn module, and was given a TorchScript one");
  }
  /// Null for a `torch::nn` module.
  const torch::jit::Module* script() const { return script_; }

 private:
  const torch::nn::Module* module_ = nullptr;
  const torch::jit::Module* script_ = nullptr;
};

}  // namespace muster

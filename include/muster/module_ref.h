#pragma once

#include <torch/nn/module.h>

#include <concepts>

namespace muster {

/// Lets a function take a module in any of LibTorch's forms: itself, its holder, or a pointer.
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

  /// The module itself, which this does not own.
  const torch::nn::Module& get() const { return *module_; }

 private:
  const torch::nn::Module* module_;
};

}  // namespace muster

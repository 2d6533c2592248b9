#pragma once

#include <ATen/core/Tensor.h>
#include <muster/module_ref.h>

#include <string>
#include <vector>

namespace muster::core {

/// A model's modules, alike for `torch::nn` and TorchScript, in the order of registration. A module
/// that is registered twice is there twice.
struct ModuleTree {
  struct Member {
    /// From the root, as in `blocks.0.weight`.
    std::string path;
    at::Tensor tensor;
  };

  /// Empty for the root.
  std::string path;
  /// As `plain_class_name` gives it.
  std::string class_name;
  /// Whether it is of a C++ type of the user's, which may hold its tensors in members of its own.
  bool has_unseen_members = false;
  /// The module's own, without those of its children.
  std::vector<Member> parameters;
  std::vector<Member> buffers;
  std::vector<ModuleTree> children;

  explicit ModuleTree(ModuleRef model, std::string root_path = {});

  /// This module and all below it, each before its children.
  std::vector<const ModuleTree*> modules() const;
};

/// `my::Block<float>`, `my::BlockImpl` and `my.Block` are all `Block`.
std::string plain_class_name(std::string name);

}  // namespace muster::core

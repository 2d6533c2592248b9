#pragma once

#include <muster/device_map.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "tests/support/matchers.h"

// Models that are nothing but names and sizes.
namespace muster::test {

using ModulePtr = std::shared_ptr<torch::nn::Module>;
using Children = std::vector<std::pair<std::string, ModulePtr>>;
using Names = std::vector<std::string>;

/// A float32 tensor of that size, with no memory.
inline at::Tensor sized(std::int64_t bytes) { return at::empty({bytes / 4}, at::kMeta); }

inline ModulePtr module_of(const std::string& class_name, const Children& children = {}) {
  const auto module = std::make_shared<torch::nn::Module>(class_name);
  for (const auto& [name, child] : children) module->register_module(name, child);
  return module;
}

inline ModulePtr layer(const at::Tensor& weight, std::int64_t buffer_bytes = 0) {
  const ModulePtr module = module_of("Layer");
  module->register_parameter("weight", weight);
  if (buffer_bytes > 0) module->register_buffer("table", sized(buffer_bytes));
  return module;
}

inline ModulePtr layer(std::int64_t bytes, std::int64_t buffer_bytes = 0) {
  return layer(sized(bytes), buffer_bytes);
}

/// The children are `0`, `1` and so on.
template <typename Make>
ModulePtr list_of(int count, const Make& make) {
  const ModulePtr list = module_of("ModuleList");
  for (int i = 0; i < count; ++i) list->register_module(std::to_string(i), make());
  return list;
}

/// 64 + 72 + 100 bytes.
inline ModulePtr small_net() {
  return module_of("Net", {{"linear1", torch::nn::Linear(3, 4).ptr()},
                           {"batchnorm", torch::nn::BatchNorm1d(4).ptr()},
                           {"linear2", torch::nn::Linear(4, 5).ptr()}});
}

/// 1000 bytes.
inline ModulePtr block() {
  return module_of("Block", {{"attention", layer(400)}, {"mlp", layer(600)}});
}

/// Four blocks between an embedding of 800 bytes and a head that is tied to it.
inline ModulePtr language_model() {
  const at::Tensor embedding = sized(800);
  return module_of(
      "Net", {{"embed", layer(embedding)}, {"h", list_of(4, block)}, {"head", layer(embedding)}});
}

/// What the function tells the user.
template <typename Function>
std::string warnings_of(const Function& function) {
  testing::internal::CaptureStderr();
  EXPECT_NO_THROW(function());
  return testing::internal::GetCapturedStderr();
}

}  // namespace muster::test

#pragma once

#include <muster/parallel_plan.h>
#include <torch/nn/module.h>

#include "core/layout/partition.h"
#include "core/model/module_tree.h"
#include "core/model/named_tensors.h"

// From the styles of modules to the slices of their parameters. None of it communicates.
namespace muster::tp {

/// A module whose weight is a matrix.
struct Layer {
  /// Empty for any other module.
  static std::optional<Layer> of(const core::ModuleTree& module);

  const core::ModuleTree* module = nullptr;
  at::Tensor weight;
  /// It may be undefined.
  at::Tensor bias;
  /// The weight's dimension that has the outputs.
  std::int64_t output_dim = 0;
  /// Whether it is LibTorch's `MultiheadAttention`, whose weight is that of its three inputs.
  bool is_stock_attention = false;

  std::int64_t inputs() const { return weight.size(1 - output_dim); }
  std::int64_t outputs() const { return weight.size(output_dim); }
};

struct SlicedParameter {
  core::ModelTensor source;
  std::int64_t dim = 0;
  core::Partition owners;
  bool is_vocabulary = false;
};

/// Styles for the attention, feed-forward and vocabulary layers that it knows by name or by shape.
std::vector<ModuleStyle> find_styles(const torch::nn::Module& model, int ranks,
                                     std::int64_t head_width);

/// In the order of `NamedTensors`. A tied parameter goes by its first module that has a style.
/// Throws if a style does not fit the model.
std::vector<SlicedParameter> slice_parameters(const torch::nn::Module& model,
                                              const core::NamedTensors& named_tensors,
                                              const std::vector<ModuleStyle>& styles, int ranks);

/// A line for each style, with those of repeated blocks as one.
std::vector<std::string> describe_styles(const std::vector<ModuleStyle>& styles);

}  // namespace muster::tp

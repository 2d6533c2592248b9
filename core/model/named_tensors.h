#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "core/model/module_tree.h"

namespace muster::core {

/// Ends the name of a buffer that Python keeps out of `state_dict()`. A checkpoint has it, and a
/// saved model does not.
inline constexpr std::string_view kNonPersistent = ":non_persistent";

/// One set of values in a model, however many names it is tied to.
struct ModelTensor {
  /// Its place in `NamedTensors::tensors`.
  std::size_t index = 0;
  std::vector<std::string> names;
  at::Tensor tensor;
  bool is_parameter = false;
  /// Other tensors on the same values, as `set_data` makes them, that some of its names belong to.
  std::vector<at::Tensor> twins;
  /// When it was listed. A buffer may have been resized since.
  std::vector<std::int64_t> first_shape;
  /// The parameters that its module's member may have been assigned, by their places. See
  /// Note [Assigned ties].
  std::vector<std::size_t> suspected_ties;
  /// If `tensor` is packed, the weight that the model has. See Note [Quantised weights].
  at::Tensor quantized{};

  /// As the model has it.
  const at::Tensor& shown() const { return quantized.defined() ? quantized : tensor; }
  const std::string& name() const { return names.front(); }
};

/// A model's parameters and then its buffers, in the order of registration.
struct NamedTensors {
  std::vector<ModelTensor> tensors;
  /// Each tensor that autograd can give a gradient, once. Twins count separately. A quantised one
  /// is there in its packed form.
  std::vector<at::Tensor> parameters;

  /// Refuses tensors on the `meta` device, which can never be given values.
  explicit NamedTensors(ModuleRef model);
  /// Takes those too, for callers that need only their shapes.
  explicit NamedTensors(const ModuleTree& tree);

  /// Name, type and shape of each tensor, for comparing ranks.
  std::vector<std::string> describe() const;
};

}  // namespace muster::core

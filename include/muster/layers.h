#pragma once

#include <muster/module_ref.h>
#include <muster/tensor_file.h>
#include <torch/nn/modules/container/sequential.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

// Fill these structs by field name. Releases may add fields.
namespace muster {

/// A part of a model's forward pass, before which a pipeline may be cut.
struct Layer {
  /// For cuts and messages.
  std::string name;
  /// Reads and changes the values of one micro-batch. They start as its inputs, which every stage
  /// has. All that layers add is sent on from stage to stage, until one erases it.
  std::function<void(TensorMap& values)> run;
  /// The parameters and buffers that it uses.
  std::vector<at::Tensor> tensors{};
  /// Its work, in the same unit as the other layers'.
  double cost = 0;
};

/// A layer that uses these modules. Its cost is the size of their matrices, but for embeddings.
Layer make_layer(std::string name, const std::vector<ModuleRef>& modules,
                 std::function<void(TensorMap& values)> run);

/// A model's forward pass, as a pipeline takes it.
struct Layers {
  /// In order. For training, they must leave a scalar called `loss`.
  std::vector<Layer> list;
  /// What a micro-batch's loss is the mean of, such as its number of labels. Empty: its rows.
  std::function<double(const TensorMap& inputs)> weigh{};
  /// Whether the losses of the micro-batches add up instead.
  bool loss_is_sum = false;
  /// Makes a micro-batch's inputs of its rows, on every stage. Empty: they are the same.
  std::function<TensorMap(TensorMap rows)> collate{};
  /// The rows of a micro-batch, if the model takes no other number.
  std::optional<std::int64_t> fixed_rows{};
  /// If not empty, why the loss of a batch is not that of its parts. A batch is then not cut,
  /// unless a number of micro-batches is given.
  std::string indivisible{};
};

/// A layer for each module. They take `input` and leave `output`. If the batch has a `target`,
/// they leave `loss(output, target)` instead. That is taken for a mean over the rows, or over the
/// integer targets other than -100, and `step` throws if it finds otherwise.
Layers layers_of(
    const torch::nn::Sequential& model,
    std::function<at::Tensor(const at::Tensor& output, const at::Tensor& target)> loss);

}  // namespace muster

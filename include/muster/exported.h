#pragma once

#include <ATen/core/ivalue.h>
#include <muster/layers.h>
#include <muster/tensor_file.h>
#include <torch/nn/module.h>

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace muster {
namespace core::graph {
class Program;
}  // namespace core::graph

/// Arguments by name.
using Keywords = std::map<std::string, c10::IValue>;

/// Fill it by field name. Releases may add fields.
struct ExportedOptions {
  /// One rate for all dropout, in place of those in the file.
  std::optional<double> dropout{};
  /// Whether a linear layer and the cross-entropy of its result become `linear_cross_entropy`,
  /// which has no second derivative.
  bool fuse_loss = true;
  /// Whether the random numbers that the graph draws, other than dropout's, are drawn after
  /// `eval()` too, as a variational autoencoder's are. Otherwise evaluating such a graph is an
  /// error.
  bool keep_noise = false;
  /// Whose operators the file may call beside ATen's, such as `torchvision`. The program must be
  /// linked with them.
  std::vector<std::string> trusted_namespaces{};
  /// Whether the loss is a sum over the rows, and no mean. Empty: as the graph shows.
  std::optional<bool> loss_is_sum{};
};

/// A tensor that an exported model takes.
struct ExportedInput {
  /// That of its argument. In a nested one, keys and positions follow with dots: `boxes.0`.
  std::string name;
  /// As in the export's example.
  c10::ScalarType dtype{};
  /// -1 stands for a size that is dynamic.
  std::vector<std::int64_t> shape;
};

/// An exported model's loss for one batch.
struct ExportedLoss {
  /// The first tensor that its `forward` returns.
  at::Tensor value;
  /// If that is a cross-entropy's mean, the number of labels that count, by which
  /// `Accelerator::accumulate` can weigh the batch. Else it is undefined.
  at::Tensor labels{};
  /// Whether it is a sum over the rows, and no mean. `Accelerator::backward` averages the ranks'.
  bool is_sum = false;
};

/// A model from Python's `torch.export.save`. It has the modules, parameters and buffers of the
/// original under the names of its `state_dict()`, and is prepared, dispatched and saved like any
/// other. A call whose inputs break the export's guards is an error.
class ExportedModule : public torch::nn::Module {
 public:
  /// Use `load_exported`.
  explicit ExportedModule(std::shared_ptr<const core::graph::Program> program);
  ExportedModule(const ExportedModule&) = delete;
  ExportedModule& operator=(const ExportedModule&) = delete;
  ~ExportedModule() override;

  /// Takes and returns what Python's `forward` does, with tuples, lists and dicts. A class that
  /// names its parts is a dict. Arguments that the export has baked in may be left out.
  c10::IValue forward(const std::vector<c10::IValue>& arguments, const Keywords& keywords = {});
  /// Takes the tensors of `inputs()`, and computes the first one that `forward` would return.
  at::Tensor first_result(const TensorMap& batch) { return loss(batch).value; }
  /// The same, for a model whose first result is its loss.
  ExportedLoss loss(const TensorMap& batch);
  /// As in its result. Empty if the loss is neither, as a sum plus a penalty on the weights is.
  std::optional<bool> loss_is_sum() const;

  /// `first_result` for `Accelerator::prepare_pipeline`, cut at the modules. The layers take the
  /// tensors of `inputs()`, and leave it as `loss`.
  Layers layers() const;

  /// Throws now if `first_result` would after `eval()`.
  void require_evaluable() const;

  /// In the order of the arguments.
  std::vector<ExportedInput> inputs() const;

 private:
  std::shared_ptr<const core::graph::Program> program_;
};

/// Reads the graph, and leaves the weights in the file until they are prepared, dispatched or used.
/// Nothing in the file is executed, and its graph can only compute with tensors.
std::shared_ptr<ExportedModule> load_exported(const std::filesystem::path& file,
                                              const ExportedOptions& options = {});

}  // namespace muster

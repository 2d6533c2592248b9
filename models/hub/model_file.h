#pragma once

#include <muster/exported.h>
#include <muster/module_ref.h>
#include <torch/csrc/jit/api/module.h>

#include <functional>

#include "models/hub/input_check.h"

namespace muster::hub {

/// A model that Python has saved with its code, through `torch.export` or as TorchScript.
class ModelFile {
 public:
  /// Leaves the weights in the file. The options are for an exported model.
  explicit ModelFile(const std::filesystem::path& path, const ExportedOptions& options);

  ModuleRef module() const;
  /// Its class and its format.
  std::string title() const;
  /// A checksum of what it computes, without its weights.
  std::string fingerprint() const;

  /// Returns whether it was evaluating. In a model that trains already, each module keeps its mode.
  bool train();
  /// Switches to evaluation. The result switches each module back.
  std::function<void()> eval();
  /// Throws now if a call would after that.
  void require_evaluable() const;

  /// Finds the arguments among a file's tensors, by name. The first may also be called `input`.
  TensorMap find_inputs(const TensorMap& tensors, const InputCheck& check) const;
  /// Arguments of the export's shapes. `length` is for the dynamic sizes after the first.
  TensorMap example_inputs(std::int64_t rows, std::int64_t length) const;
  /// The number of rows that the model must be given, if that is baked in.
  std::optional<std::int64_t> fixed_rows() const;
  /// The first tensor that its `forward` returns.
  ExportedLoss call(const TensorMap& inputs);
  /// Empty if that is neither a sum nor a mean over the rows.
  std::optional<bool> loss_is_sum() const { return loss_is_sum_; }
  /// `call` for a pipeline. Throws for TorchScript.
  Layers layers() const;

 private:
  std::filesystem::path path_;
  /// Just one of them is set.
  std::shared_ptr<ExportedModule> exported_;
  std::optional<torch::jit::Module> script_;
  std::optional<bool> loss_is_sum_;
};

}  // namespace muster::hub

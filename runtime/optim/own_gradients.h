#pragma once

#include "core/tensor/data_calls.h"
#include "core/tensor/stamp.h"
#include "runtime/models/prepared_models.h"

namespace muster::detail {

/// Gradients that the program has made by itself are shared at the step, which is too late for
/// LibTorch's clipping. That reads them through `data()`, so they are shared at its first call.
class OwnGradients {
 public:
  /// `share` is called on the thread that makes this, and is told whether there are any.
  OwnGradients(const PreparedModels& models, std::function<void(bool)> share);

  /// The present gradients are those of a backward pass, or have been shared.
  void note_shared(bool by_pass);
  /// A step has used them, or they have been cleared.
  void note_used();

 private:
  void before_data(const at::TensorBase& tensor);
  bool has_own() const;

  const PreparedModels& models_;
  std::function<void(bool)> share_;
  std::vector<core::Stamp> shared_;
  bool has_pass_ = false;
  bool is_waiting_ = true;
  core::DataCallWatcher watcher_;
};

}  // namespace muster::detail

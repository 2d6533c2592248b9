#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

#include "core/comm/process_group.h"

// Updates that go round Muster: by hand, or by a direct call of the program's own optimizer.
namespace muster::detail {

/// Tells whether some weights have changed. It takes a pass over them, and the host waits for it.
class WeightProbe {
 public:
  explicit WeightProbe(std::vector<at::Tensor> weights);
  bool sees_change() const;

 private:
  std::vector<at::Tensor> weights_;
  at::Tensor size_;
};

/// Follows the tensors of no prepared model that backward passes reach. Most are inputs, and live
/// for a step. One that lives on and changes is being trained, with nobody to share its gradient.
class StrayLeaves {
 public:
  /// Before a pass. `time` grows with each step of an optimizer, or with each pass where there is
  /// none. Returns those that have changed since an earlier time.
  std::vector<at::Tensor> note(const std::vector<at::Tensor>& leaves, std::uint64_t time);
  /// Those that have outlived a step, and are still there.
  std::vector<at::Tensor> lasting() const;
  void clear() { seen_.clear(); }

 private:
  struct Seen {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    /// When it is next looked at.
    std::uint64_t due;
    /// Undefined until it has outlived a step.
    at::Tensor size{};
  };

  std::unordered_map<const void*, Seen> seen_;
};

/// Collective. Whether all ranks have the same values in it.
bool is_same_on_all_ranks(core::ProcessGroup& process_group, const at::Tensor& tensor);

}  // namespace muster::detail

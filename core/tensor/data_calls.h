#pragma once

#include <ATen/core/TensorBase.h>

#include <functional>
#include <memory>

namespace muster::core {

/// While it lives, it hears of the program's calls of `data()` on tensors that need no gradient,
/// outside backward passes, on the thread that has made it. It may give the tensor other values.
class DataCallWatcher {
 public:
  using Hear = std::function<void(const at::TensorBase&)>;

  explicit DataCallWatcher(Hear hear);
  static void announce(const at::TensorBase& tensor);

 private:
  std::shared_ptr<Hear> hear_;
};

}  // namespace muster::core

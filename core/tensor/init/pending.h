#pragma once

#include "core/tensor/storage.h"

namespace muster::core {

/// The provider of a tensor that has not been given its first values yet.
class Pending : public Provider {
 public:
  /// Null for any other tensor.
  static std::shared_ptr<Pending> of(const at::Tensor& tensor) {
    return std::dynamic_pointer_cast<Pending>(provider_of(tensor));
  }

  /// The values in a tensor of their own.
  virtual at::Tensor values(const at::Tensor& tensor) const = 0;
  /// The tensor in another type, which is pending too.
  virtual at::Tensor converted(const at::Tensor& tensor, at::ScalarType dtype) const = 0;
  /// Makes it an ordinary tensor, with its values.
  virtual void materialise(const at::Tensor& tensor) = 0;
};

}  // namespace muster::core

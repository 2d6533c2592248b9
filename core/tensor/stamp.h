#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

namespace muster::core {

/// Tells whether a program has changed a tensor, without a look at its values. It sees operators in
/// place, on views and on what `data()` has returned too, `set_data`, and another tensor in its
/// place. It misses raw pointers. It keeps no memory alive.
class Stamp {
 public:
  /// That of an undefined tensor.
  Stamp() = default;
  explicit Stamp(const at::Tensor& tensor);

  bool matches(const at::Tensor& tensor) const;
  /// How often the tensor has been written in place since. 0 if it has other memory now.
  std::int64_t writes_to(const at::Tensor& tensor) const;

  /// The tensors that `data()` has made of one storage.
  class Aliases;

 private:
  bool is_of(const at::Tensor& tensor) const;

  /// Only to be compared.
  const void* tensor_ = nullptr;
  std::shared_ptr<Aliases> aliases_;
  std::int64_t offset_ = 0;
  std::int64_t writes_ = 0;
};

}  // namespace muster::core

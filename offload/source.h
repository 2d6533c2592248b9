#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "core/io/stored_tensor.h"

namespace muster::offload {

/// Where the values of a tensor are: in a file or in memory.
class Source {
 public:
  /// The values pass through `rounded_to` on their way out.
  explicit Source(core::StoredTensor stored, std::optional<at::ScalarType> rounded_to = {});
  explicit Source(const at::Tensor& values, std::optional<at::ScalarType> rounded_to = {});

  /// Null if they are in memory.
  const core::StoredTensor* stored() const { return stored_ ? &*stored_ : nullptr; }
  bool is_on_host() const { return stored_ || values_.is_cpu(); }
  /// Whether the file's bytes can be used as they lie, as elements of this type.
  bool can_be_mapped_as(at::ScalarType dtype) const;
  /// Undefined unless they are in memory in just that form.
  at::Tensor as_they_are(c10::Device device, at::ScalarType dtype) const;

  /// Moves large values from the CPU's memory to pinned memory, which `gpu` reads with no copy in
  /// between. Returns false if there is none to be had.
  bool pin(c10::Device gpu);

  /// Fills the flat `out` with the elements from `first` on. The host's go to a device through
  /// pinned pieces, on the current stream.
  void read(std::int64_t first, const at::Tensor& out) const;
  /// All of them, flat. It makes no copy if they are in that form already.
  at::Tensor whole(c10::Device device, at::ScalarType dtype) const;

 private:
  at::ScalarType dtype() const { return stored_ ? stored_->spec.dtype : values_.scalar_type(); }
  bool is_exactly(at::ScalarType wanted) const;
  at::Tensor piece(std::int64_t first, std::int64_t count, bool is_for_device) const;

  std::optional<core::StoredTensor> stored_;
  at::Tensor values_;
  std::optional<at::ScalarType> rounded_to_;
  bool is_pinned_ = false;
};

}  // namespace muster::offload

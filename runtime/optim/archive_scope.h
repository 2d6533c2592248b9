#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <utility>

namespace muster::detail {

/// While it lives, each tensor that this thread writes to an archive is passed through a function.
class ArchiveScope {
 public:
  using Replace = std::function<at::Tensor(const at::Tensor&)>;

  explicit ArchiveScope(Replace replace)
      : replace_(std::move(replace)), outer_(std::exchange(current, this)) {}
  ArchiveScope(const ArchiveScope&) = delete;
  ArchiveScope& operator=(const ArchiveScope&) = delete;
  ~ArchiveScope() { current = outer_; }

  static at::Tensor values_of(const at::Tensor& tensor) {
    return current != nullptr && tensor.defined() ? current->replace_(tensor) : tensor;
  }

 private:
  static inline thread_local const ArchiveScope* current = nullptr;

  Replace replace_;
  const ArchiveScope* outer_;
};

}  // namespace muster::detail

#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <memory>

#include "base/descriptor.h"
#include "base/heap.h"

namespace muster::detail {

/// A file that holds tensors in place of memory. It loses its name at once, so it vanishes with its
/// process however that ends.
///
/// Its tensors are mappings of it, so any code can use them. A step uses `read` and `write`
/// instead, which take no page faults, leave nothing resident and report a full disk. The system's
/// cache fetches ahead and writes behind.
class StateFile : public std::enable_shared_from_this<StateFile> {
 public:
  explicit StateFile(std::filesystem::path folder);

  /// Takes the disk's room for so many bytes of tensors in all, or throws.
  void reserve(std::size_t bytes);
  /// A contiguous tensor on the CPU, with no values yet.
  at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype);

  /// Whether it is all or a part of one of those.
  static bool holds(const at::Tensor& tensor);
  // `part` is a contiguous part of one, and the other tensor is of its size and type, on the CPU.
  static void read(const at::Tensor& part, const at::Tensor& out);
  /// False, with `errno` set, if the disk does not take it.
  [[nodiscard]] static bool write(const at::Tensor& part, const at::Tensor& values);
  /// After operators have used it: its pages no longer count as this process's. Any other tensor is
  /// left alone.
  static void unmap(const at::Tensor& tensor);

 private:
  struct Slot;

  static const Slot* slot_of(const at::Tensor& tensor);
  static void free_slot(void* slot);

  std::filesystem::path folder_;
  Descriptor file_;
  Heap heap_;
  std::size_t size_ = 0;
};

}  // namespace muster::detail

#pragma once

#include <unordered_map>

#include "core/tensor/operator_call.h"

namespace muster::core {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// Null for a tensor that has none, such as a sparse one.
const c10::StorageImpl* storage_key(const at::Tensor& tensor);

/// Of a tensor's shape, type and device.
std::size_t layout_hash(const at::Tensor& tensor);
/// Of an operator and its arguments, with `of_tensor` for each tensor among them.
std::size_t call_hash(const OperatorCall& call,
                      const std::function<std::size_t(const at::Tensor&)>& of_tensor);

/// Where the values of tensors come from, as a hash of the operators and the outside tensors behind
/// each storage. Equal hashes mean equal values, and finding that out takes no wait for a device.
class Provenance {
 public:
  /// A storage that it has not met is taken to come from outside.
  std::size_t of(const at::Tensor& tensor);
  /// Whether a noted operator has made the tensor's storage.
  bool has_made(const at::Tensor& tensor) const;

  void note_input(const at::Tensor& tensor, std::size_t position);
  void note_write(const at::Tensor& tensor, std::size_t call);
  /// A view of a known storage changes nothing.
  void note_result(const at::Tensor& tensor, std::size_t call);

  /// What a later call finds: the storages that still live, none of them made by it. With
  /// `rewound`, those from outside are as they were before any write.
  Provenance for_later_call(bool rewound) const;
  void forget_dead();

 private:
  struct Origin {
    /// It also keeps the address from being used again.
    WeakStorage storage;
    std::size_t hash;
    std::size_t first_hash;
    bool is_made;
  };

  Origin& origin_of(const at::Tensor& tensor, std::size_t hash, bool is_made);

  std::unordered_map<const c10::StorageImpl*, Origin> origins_;
};

}  // namespace muster::core

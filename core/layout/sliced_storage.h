#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <memory>
#include <optional>
#include <string>

#include "core/layout/shard.h"
#include "core/tensor/interceptor.h"

// Note [Sliced tensors]
// A model's code has global sizes in it, so under tensor parallelism a tensor keeps its global
// shape. Its storage is hollow, and says which of its elements each rank has. Views share that
// storage, so they need no rules: which dimension of a view is sliced follows from its strides.
// Autograd records ordinary operators on these shapes, and the rules run below it, in the backward
// pass too. An operator with no rule all-gathers its arguments first, which is always right. A
// tensor that is not sliced is the same on all ranks of the group.
//
// Context parallelism slices activations in the same way, along their sequence. Its slices are the
// outer ones: a rank's part may itself be sliced for tensor parallelism. To the rules of the
// context axis that is an ordinary tensor, and their operators on it reach those of the other.
namespace muster::core {

enum class SliceAxis : std::uint8_t { kTensor, kContext };

/// While it lives, this thread sees only the slices of one axis, or with none those of both.
class AxisScope {
 public:
  explicit AxisScope(std::optional<SliceAxis> axis);
  AxisScope(const AxisScope&) = delete;
  AxisScope& operator=(const AxisScope&) = delete;
  ~AxisScope();

 private:
  std::optional<SliceAxis> outer_;
};

/// As `make_view`, for a storage that may be sliced.
at::Tensor view_on(const c10::Storage& storage, at::IntArrayRef sizes, at::IntArrayRef strides,
                   std::int64_t offset, at::ScalarType dtype);

/// What stands behind the storage of a sliced tensor. See Note [Sliced tensors].
class SlicedStorage {
 public:
  enum class Role : std::uint8_t {
    /// Once it has been all-gathered, it stays whole.
    kActivation,
    /// Not sliced: each rank has one term of a sum. It is all-reduced when its values are needed.
    kPartialSum,
    kParameter,
    kGradient,
  };

  SlicedStorage(Shard part, Role its_role, std::string its_name = {})
      : shard(std::move(part)), role(its_role), name(std::move(its_name)) {}

  /// Null for an ordinary tensor.
  static std::shared_ptr<SlicedStorage> of(const at::Tensor& tensor);
  /// The same, but null while the storage is held, and so has its values.
  static std::shared_ptr<SlicedStorage> of_hollow(const at::Tensor& tensor);
  /// Frees the memory of a tensor that fills its storage, and makes it sliced.
  static void bind(const at::Tensor& tensor, std::shared_ptr<SlicedStorage> sliced);

  ProcessGroup& group() const { return *shard.holders; }
  bool is_state() const { return role == Role::kParameter || role == Role::kGradient; }

  // Each is given its own storage, and all but `release` are collective.

  /// All elements, flat. A storage that is no state becomes an ordinary one.
  at::Tensor all_gather(const c10::Storage& storage, const std::string& tag);
  /// Gives the storage its values until `release`. For a state only.
  void hold(const c10::Storage& storage, const std::string& tag);
  void release(const c10::Storage& storage);
  /// If it is held, brings its values up to date with the shards.
  void refresh(const std::string& tag);

  /// While it is held: gives the shard what an operator has written to the storage.
  void write_back();
  /// While it is held: from now on `write_back_changes` finds what has been written by any means.
  void watch();
  void write_back_changes();
  /// An operator has changed the shard.
  void note_write();
  /// For a number or a whole tensor that has gone into such a change.
  void note_operand(double number);
  void note_operand(const at::Tensor& whole);

  Shard shard;
  Role role;
  SliceAxis axis = SliceAxis::kTensor;
  /// Of a parameter, for messages.
  std::string name;
  /// Stands for what the program has written to it, and must be the same on all ranks.
  std::uint64_t writes = 0;
  /// Stands for the operands of those writes, and must be the same but for rounding.
  double operands = 0;

 private:
  void hollow(const c10::Storage& storage) const;

  int holds_ = 0;
  at::Tensor held_;
  /// The fingerprint of `held_`, while it is watched.
  std::optional<std::uint64_t> seen_;
};

/// While it lives, this thread's operators are those of one rank on its parts. Neither autograd nor
/// autocast sees them, but FSDP does, which may have sharded those parts further.
class LocalOperators {
 public:
  LocalOperators();
  /// Whether one lives on this thread.
  static bool are_running();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  std::optional<HandlerScope> no_handler_;
};

}  // namespace muster::core

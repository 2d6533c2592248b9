#pragma once

#include "core/layout/sliced_storage.h"

// Between sliced tensors and this rank's parts of them. See Note [Sliced tensors]. Operators on the
// parts need `LocalOperators`.
namespace muster::core {

/// How a tensor is divided along one of its dimensions.
struct Slicing {
  ProcessGroup* group = nullptr;
  std::int64_t dim = 0;
  Partition owners;
  SliceAxis axis = SliceAxis::kTensor;

  std::int64_t own_count() const { return owners.count_of(group->rank()); }
  Slicing along(std::int64_t other) const { return {group, other, owners, axis}; }
  bool operator==(const Slicing&) const = default;
};

struct Slice {
  Slicing slicing;
  /// A view of this rank's elements. Only its size along that dimension differs from the tensor's.
  at::Tensor local;
};

/// Empty unless the tensor is sliced, and along just one dimension. That is alike on all ranks.
std::optional<Slice> slice_of(const at::Tensor& tensor);

/// The same for a tensor of which this rank has some positions.
std::optional<Slice> context_slice_of(const at::Tensor& tensor);

/// This rank's rows of a matrix. Empty unless each rank has one run of them.
std::optional<Range> vocabulary_rows(const at::Tensor& weight);

/// Collective if the tensor is sliced. An ordinary tensor with its values, for reading.
at::Tensor unsliced(const at::Tensor& tensor, const std::string& tag);
/// Collective if the tensor is sliced in another way. This rank's part of it, for reading.
at::Tensor local_part(const at::Tensor& tensor, const Slicing& slicing, const std::string& tag);

/// The sliced tensor of which this rank has `local`, which it takes over. `strides` are those of
/// the whole, which must be dense; by default it is contiguous.
at::Tensor make_sliced(const at::Tensor& local, const Slicing& slicing,
                       at::IntArrayRef strides = {},
                       SlicedStorage::Role role = SlicedStorage::Role::kActivation);

/// The sum of the ranks' terms, which is all-reduced when its values are first needed.
at::Tensor make_partial_sum(const at::Tensor& term, ProcessGroup& group, SliceAxis axis);
/// In a backward pass: all-reduces such a sum by the pass's end, if anything still has it then.
void complete_with_pass(const at::Tensor& sum);
/// This rank's term of a view of one. Undefined for any other tensor.
at::Tensor term_of(const at::Tensor& sum);

}  // namespace muster::core

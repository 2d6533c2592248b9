#include "core/layout/sliced_tensor.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

#include "core/tensor/storage.h"

namespace muster::core {
namespace {

/// A view that changes its owner more often is not worth following.
constexpr int kMaxOwnerChanges = 4096;

/// Where a rank keeps its indices of the sliced dimension, as long as one stride leads through
/// them.
class LocalSteps {
 public:
  /// Takes the next `count` indices, which lie `stride` apart. Returns whether they fit.
  bool add(std::int64_t offset, std::int64_t count, std::int64_t stride) {
    if (count_ == 0) first_ = offset;
    if (count_ == 1) stride_ = offset - first_;
    if (count_ == 0 && count > 1) stride_ = stride;
    const bool fits = offset == first_ + (count_ * stride_) && (count == 1 || stride_ == stride);
    count_ += count;
    return fits;
  }

  std::int64_t first() const { return first_; }
  std::int64_t count() const { return count_; }
  std::int64_t stride() const { return stride_; }

 private:
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
  std::int64_t stride_ = 1;
};

}  // namespace

std::optional<Slice> slice_of(const at::Tensor& tensor) {
  const std::shared_ptr<SlicedStorage> sliced = SlicedStorage::of_hollow(tensor);
  if (!sliced || !sliced->shard.layout.is_sliced()) return std::nullopt;
  const at::Tensor& elements = sliced->shard.local;
  if (tensor.dtype() != elements.dtype() || tensor.numel() == 0 || tensor.is_conj() ||
      tensor.is_neg()) {
    return std::nullopt;
  }
  const Partition& pattern = sliced->shard.layout.slices;
  const int own = sliced->group().rank();

  // A step of whole periods keeps the owner. Of the other dimensions only the slowest may change
  // it, so the rest make a block that must have one owner.
  c10::DimVector sizes(tensor.sizes());
  c10::DimVector strides(tensor.strides());
  std::int64_t dim = -1;
  std::int64_t block = 1;
  for (std::int64_t i = 0; i < tensor.dim(); ++i) {
    if (sizes[i] == 1) continue;
    if (strides[i] % pattern.size() == 0) {
      strides[i] = strides[i] / pattern.size() * pattern.count_of(own);
      continue;
    }
    block += (sizes[i] - 1) * strides[i];
    if (dim < 0 || strides[i] > strides[dim]) dim = i;
  }
  if (dim < 0) return std::nullopt;
  const std::int64_t stride = strides[dim];
  block -= (sizes[dim] - 1) * stride;

  Slicing slicing{&sliced->group(), dim, {}};
  c10::SmallVector<LocalSteps, 8> steps(sliced->group().size());
  int changes = 0;
  for (std::int64_t index = 0; index < sizes[dim]; index = slicing.owners.size()) {
    const std::int64_t start = tensor.storage_offset() + (index * stride);
    const auto [end, owner] = pattern.run_at(start);
    if (start + block > end || ++changes > kMaxOwnerChanges) return std::nullopt;
    const std::int64_t count = std::min(((end - start - block) / stride) + 1, sizes[dim] - index);
    if (!steps[owner].add(pattern.count_before(owner, start), count, stride)) return std::nullopt;
    slicing.owners.append(count, owner);
  }
  sizes[dim] = steps[own].count();
  strides[dim] = steps[own].stride();
  return Slice{std::move(slicing),
               make_view(elements.storage(), sizes, strides,
                         elements.storage_offset() + steps[own].first(), elements.scalar_type())};
}

std::optional<Range> vocabulary_rows(const at::Tensor& weight) {
  const auto slice = weight.dim() == 2 ? slice_of(weight) : std::nullopt;
  if (!slice || slice->slicing.dim != 0) return std::nullopt;
  const auto& [group, dim, owners] = slice->slicing;
  for (int rank = 0; rank < group->size(); ++rank) {
    if (owners.ranges_of(rank).size() != 1) return std::nullopt;
  }
  return owners.ranges_of(group->rank()).front();
}

at::Tensor unsliced(const at::Tensor& tensor, const std::string& tag) {
  const auto sliced = tensor.defined() ? SlicedStorage::of_hollow(tensor) : nullptr;
  if (!sliced) return tensor;
  const at::Tensor whole = sliced->all_gather(tensor.storage(), tag);
  if (!sliced->is_state()) return tensor;
  at::Tensor view = make_view(whole.storage(), tensor.sizes(), tensor.strides(),
                              tensor.storage_offset(), tensor.scalar_type());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor local_part(const at::Tensor& tensor, const Slicing& slicing, const std::string& tag) {
  if (auto slice = slice_of(tensor); slice && slice->slicing == slicing) return slice->local;
  const at::Tensor whole = unsliced(tensor, tag);
  std::vector<at::Tensor> pieces;
  for (const Range& range : slicing.owners.ranges_of(slicing.group->rank())) {
    pieces.push_back(whole.narrow(slicing.dim, range.first, range.count));
  }
  if (pieces.empty()) return whole.narrow(slicing.dim, 0, 0);
  return pieces.size() == 1 ? pieces.front() : at::cat(pieces, slicing.dim);
}

at::Tensor make_sliced(const at::Tensor& local, const Slicing& slicing, at::IntArrayRef strides,
                       SlicedStorage::Role role) {
  const std::int64_t dim = slicing.dim;
  c10::DimVector sizes(local.sizes());
  sizes[dim] = slicing.owners.size();
  const std::int64_t count = c10::multiply_integers(sizes);
  if (count == 0) return at::empty(sizes, local.options());
  const c10::DimVector global =
      strides.empty() ? c10::contiguous_strides(sizes) : c10::DimVector(strides);
  // The stride of a dimension of one index means nothing.
  const std::int64_t step = sizes[dim] > 1 ? global[dim] : 1;

  // The part has its elements in the order of the whole's storage.
  c10::DimVector wanted = global;
  bool is_in_order = true;
  for (std::int64_t i = 0; i < local.dim(); ++i) {
    if (global[i] > step) wanted[i] = global[i] / sizes[dim] * local.size(dim);
    is_in_order &= local.size(i) <= 1 || local.stride(i) == wanted[i];
  }
  const at::Tensor ordered =
      is_in_order || local.numel() == 0
          ? local
          : at::empty_strided(local.sizes(), wanted, local.options()).copy_(local);
  Shard shard{.layout = {.count = count,
                         .slices = slicing.owners.scaled(step).shortest_period(),
                         .slice_count = slicing.group->size()},
              .local = make_view(ordered.storage(), {ordered.numel()}, {1},
                                 ordered.storage_offset(), ordered.scalar_type()),
              .holders = slicing.group};
  at::Tensor tensor = make_hollow(sizes, global, local.scalar_type(), local.device());
  SlicedStorage::bind(tensor, std::make_shared<SlicedStorage>(std::move(shard), role));
  return tensor;
}

}  // namespace muster::core

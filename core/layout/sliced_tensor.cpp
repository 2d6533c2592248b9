#include "core/layout/sliced_tensor.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/engine.h>

#include <numeric>

#include "core/tensor/storage.h"

namespace muster::core {
namespace {

/// A view that changes its owner more often is not worth following, unless it is a batch of
/// sequences, which does so in each row.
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

at::Tensor flat_view_of(const at::Tensor& dense) {
  return view_on(dense.storage(), {dense.numel()}, {1}, dense.storage_offset(),
                 dense.scalar_type());
}

at::Tensor standing_for(std::shared_ptr<SlicedStorage> sliced, SliceAxis axis,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  sliced->axis = axis;
  const at::Tensor& part = sliced->shard.local;
  at::Tensor tensor = make_hollow(sizes, strides, part.scalar_type(), part.device());
  SlicedStorage::bind(tensor, std::move(sliced));
  return tensor;
}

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

  Slicing slicing{&sliced->group(), dim, {}, sliced->axis};
  c10::SmallVector<LocalSteps, 8> steps(sliced->group().size());
  int changes = 0;
  for (std::int64_t index = 0; index < sizes[dim]; index = slicing.owners.size()) {
    const std::int64_t start = tensor.storage_offset() + (index * stride);
    const auto [end, owner] = pattern.run_at(start);
    if (start + block > end) return std::nullopt;
    if (sliced->axis != SliceAxis::kContext && ++changes > kMaxOwnerChanges) return std::nullopt;
    const std::int64_t count = std::min(((end - start - block) / stride) + 1, sizes[dim] - index);
    if (!steps[owner].add(pattern.count_before(owner, start), count, stride)) return std::nullopt;
    slicing.owners.append(count, owner);
  }
  sizes[dim] = steps[own].count();
  strides[dim] = steps[own].stride();
  return Slice{std::move(slicing),
               view_on(elements.storage(), sizes, strides,
                       elements.storage_offset() + steps[own].first(), elements.scalar_type())};
}

std::optional<Slice> context_slice_of(const at::Tensor& tensor) {
  const AxisScope context(SliceAxis::kContext);
  return slice_of(tensor);
}

std::optional<Range> vocabulary_rows(const at::Tensor& weight) {
  const auto slice = weight.dim() == 2 ? slice_of(weight) : std::nullopt;
  if (!slice || slice->slicing.dim != 0) return std::nullopt;
  const auto& [group, dim, owners, axis] = slice->slicing;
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
  if (whole.stride(slicing.dim) == 0) return whole.narrow(slicing.dim, 0, slicing.own_count());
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
  c10::DimVector order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::int64_t i) { return global[i]; });
  const at::Tensor ordered =
      (std::ranges::is_sorted(order) ? local : local.permute(order)).contiguous();
  Shard shard{.layout = {.count = count,
                         .slices = slicing.owners.scaled(step).shortest_period(),
                         .slice_count = slicing.group->size()},
              .local = flat_view_of(ordered),
              .holders = slicing.group};
  return standing_for(std::make_shared<SlicedStorage>(std::move(shard), role), slicing.axis, sizes,
                      global);
}

at::Tensor make_partial_sum(const at::Tensor& term, ProcessGroup& group, SliceAxis axis) {
  const at::Tensor dense = term.is_non_overlapping_and_dense() ? term : term.contiguous();
  return standing_for(
      std::make_shared<SlicedStorage>(Shard{{.count = dense.numel()}, flat_view_of(dense), &group},
                                      SlicedStorage::Role::kPartialSum),
      axis, dense.sizes(), dense.strides());
}

void complete_with_pass(const at::Tensor& sum) {
  torch::autograd::Engine::get_default_engine().queue_callback(
      [weak = sum.storage().getWeakStorageImpl()] {
        const c10::Storage storage(weak.lock());
        if (storage) unsliced(make_view(storage, {0}, {1}, 0, at::kByte), {});
      });
}

at::Tensor term_of(const at::Tensor& sum) {
  const auto sliced = SlicedStorage::of(sum);
  if (!sliced || sliced->role != SlicedStorage::Role::kPartialSum) return {};
  const at::Tensor& terms = sliced->shard.local;
  return view_on(terms.storage(), sum.sizes(), sum.strides(),
                 terms.storage_offset() + sum.storage_offset(), sum.scalar_type());
}

}  // namespace muster::core

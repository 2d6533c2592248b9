#include "core/layout/sliced_storage.h"

#include <fmt/format.h>

#include <cmath>

#include "core/comm/copies.h"
#include "core/comm/fingerprint.h"
#include "core/tensor/storage.h"
#include "core/tensor/tensor_keys.h"

namespace muster::core {
namespace {

thread_local std::optional<SliceAxis> visible_axis;

// As a provider does, it rides in the context of the storage's data pointer.
using SlicedContext = std::shared_ptr<SlicedStorage>;
void delete_sliced_context(void* context) { delete static_cast<SlicedContext*>(context); }

const SlicedContext* sliced_context(const c10::Storage& storage) {
  if (!storage) return nullptr;
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<SlicedContext>(
      &delete_sliced_context);
}

c10::impl::LocalDispatchKeySet keys_for_local_operators() {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_ | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                   c10::autocast_dispatch_keyset | kPrecisionKeys |
                   c10::DispatchKeySet({kGuardKey, kVocabularyKey});
  const c10::DispatchKeySet interceptor(kInterceptKey);
  keys.excluded_ =
      Provider::any_alive() ? keys.excluded_ - interceptor : keys.excluded_ | interceptor;
  return keys;
}

}  // namespace

AxisScope::AxisScope(std::optional<SliceAxis> axis) : outer_(std::exchange(visible_axis, axis)) {}

AxisScope::~AxisScope() { visible_axis = outer_; }

at::Tensor view_on(const c10::Storage& storage, at::IntArrayRef sizes, at::IntArrayRef strides,
                   std::int64_t offset, at::ScalarType dtype) {
  at::Tensor view = make_view(storage, sizes, strides, offset, dtype);
  if (sliced_context(storage) != nullptr) keys_of(view) = view.key_set().add(kSlicedKey);
  return view;
}

LocalOperators::LocalOperators() : keys_(keys_for_local_operators()) {
  if (Provider::any_alive()) no_handler_.emplace(nullptr);
}

bool LocalOperators::are_running() {
  return c10::impl::tls_is_dispatch_keyset_excluded(
      c10::DispatchKeySet({kGuardKey, kVocabularyKey}));
}

std::shared_ptr<SlicedStorage> SlicedStorage::of(const at::Tensor& tensor) {
  const SlicedContext* context = sliced_context(tensor.unsafeGetTensorImpl()->unsafe_storage());
  const bool is_visible =
      context != nullptr && visible_axis.value_or((*context)->axis) == (*context)->axis;
  return is_visible ? *context : nullptr;
}

std::shared_ptr<SlicedStorage> SlicedStorage::of_hollow(const at::Tensor& tensor) {
  std::shared_ptr<SlicedStorage> sliced = of(tensor);
  return sliced && sliced->holds_ == 0 ? sliced : nullptr;
}

void SlicedStorage::bind(const at::Tensor& tensor, std::shared_ptr<SlicedStorage> sliced) {
  auto* context = new SlicedContext(std::move(sliced));
  unbind(tensor.storage(), {nullptr, context, &delete_sliced_context, tensor.device()});
  (*context)->hollow(tensor.storage());
  keys_of(tensor) = tensor.key_set().add(kSlicedKey);
}

void SlicedStorage::hollow(const c10::Storage& storage) const {
  static const std::string for_others =
      "Under tensor or context parallelism each rank has only a slice of this tensor, so its "
      "memory cannot be "
      "read directly. Copy it on all ranks, as in torch::empty_like(tensor).copy_(tensor).";
  hollow_out(storage,
             role != Role::kParameter
                 ? for_others
                 : fmt::format("Under tensor parallelism each rank has only a slice of the "
                               "parameter '{}'. To reach its memory directly, hold "
                               "Accelerator::full_weights on its module.",
                               name));
}

at::Tensor SlicedStorage::all_gather(const c10::Storage& storage, const std::string& tag) {
  const LocalOperators local;
  const AxisScope both(std::nullopt);
  at::Tensor whole = shard.local;
  if (const auto inner = of_hollow(whole)) inner->all_gather(whole.storage(), tag);
  if (role == Role::kPartialSum) {
    group().run_in_stream(all_reduce(axis == SliceAxis::kTensor
                                         ? "adding up a tensor-parallel product"
                                         : "adding up a sum over the sequence",
                                     whole, Reduction::kSum));
  } else {
    whole = shard.unshard(name.empty() ? tag : fmt::format("{}, '{}'", tag, name), whole);
  }
  if (is_state()) return whole;
  // That may be the end of this object.
  unbind(storage, {whole.mutable_data_ptr(), new at::Tensor(whole),
                   [](void* owner) { delete static_cast<at::Tensor*>(owner); }, whole.device()});
  return whole;
}

void SlicedStorage::hold(const c10::Storage& storage, const std::string& tag) {
  if (holds_ == 0) {
    held_ = all_gather(storage, tag);
    lend(storage, held_.mutable_data_ptr());
  }
  ++holds_;
}

void SlicedStorage::release(const c10::Storage& storage) {
  if (--holds_ > 0) return;
  // Resizing gives a storage other memory.
  if (sliced_context(storage) != nullptr) hollow(storage);
  held_.reset();
  seen_.reset();
}

void SlicedStorage::refresh(const std::string& tag) {
  if (holds_ == 0) return;
  const LocalOperators local;
  overwrite(held_, shard.unshard(tag, shard.local));
  seen_.reset();
  watch();
}

void SlicedStorage::write_back() {
  const LocalOperators local;
  shard.local.copy_(shard.part_of(held_));
  note_write();
}

void SlicedStorage::watch() {
  if (!seen_) seen_ = Fingerprint({held_}).get();
}

void SlicedStorage::write_back_changes() {
  if (!seen_) return;
  const std::uint64_t now = Fingerprint({held_}).get();
  if (std::exchange(*seen_, now) == now) return;
  write_back();
  writes += now;
}

void SlicedStorage::note_write() {
  if (!is_state()) return;
  mark_changed(shard.local);
  ++writes;
}

// The sign counts, but the terms must not cancel.
void SlicedStorage::note_operand(double number) {
  if (std::isfinite(number)) operands += std::abs(number) + (number / 2);
}

void SlicedStorage::note_operand(const at::Tensor& whole) {
  if (whole.is_complex()) return;
  const LocalOperators local;
  const at::Tensor values = whole.to_dense().to(at::kFloat);
  note_operand((values.abs().sum() + (values.sum() / 2)).item<double>());
}

}  // namespace muster::core

#include "core/io/archived.h"

#include <ATen/ops/empty.h>

#include "base/fail.h"
#include "core/io/bad_file.h"
#include "core/io/checkpoint.h"
#include "core/tensor/interceptor.h"
#include "core/tensor/views.h"

namespace muster::core {

std::shared_ptr<Archived> Archived::of(const at::Tensor& tensor) {
  return std::dynamic_pointer_cast<Archived>(provider_of(tensor));
}

void Archived::leave_pending(const c10::Storage& storage, std::shared_ptr<Pending> provider) {
  bind_provider(storage, std::move(provider));
  hollow_out(storage,
             "This tensor is still in its model's file. Call Accelerator::prepare or "
             "muster::dispatch_model on the model first.");
  intercept_this_thread();
}

void Archived::verify() const {
  require_unchanged(*file_);
  if (checksum_) std::call_once(verification_, [this] { checksum_->verify(*file_); });
}

StoredTensor Archived::locate(const std::string& name, const at::Tensor& tensor) const {
  if (byte_span(tensor).second > tensor.storage().nbytes()) {
    refuse_damaged(*file_, fmt::format("'{}' is larger than its storage", name));
  }
  verify();
  const at::ScalarType dtype = conversion_ ? conversion_->first : tensor.scalar_type();
  return {.spec = {name, dtype, tensor.sizes().vec()},
          .file = file_,
          .offset = offset_ + (tensor.storage_offset() * c10::elementSize(dtype)),
          .strides = tensor.is_contiguous() ? std::vector<std::int64_t>() : tensor.strides().vec()};
}

at::Tensor Archived::converted(const at::Tensor& tensor, at::ScalarType dtype) const {
  const at::ScalarType stored = conversion_ ? conversion_->first : tensor.scalar_type();
  const auto provider = std::make_shared<Archived>(
      file_, offset_ + (tensor.storage_offset() * c10::elementSize(stored)), checksum_);
  provider->conversion_ = {stored, dtype};
  at::Tensor result = make_hollow(tensor.sizes(), tensor.strides(), dtype, c10::kCPU);
  leave_pending(result.storage(), provider);
  return result;
}

c10::Storage Archived::read_storage(const at::Tensor& tensor) const {
  verify();
  const NoInterception own_operators;
  const auto [stored, own] = conversion_.value_or(std::pair(at::kByte, at::kByte));
  const auto count = static_cast<std::int64_t>(tensor.storage().nbytes() / c10::elementSize(own));
  const at::Tensor flat = at::empty({count}, own);
  read_elements({.spec = {"", stored, {count}}, .file = file_, .offset = offset_}, 0, flat);
  require_unchanged(*file_);
  return flat.storage();
}

at::Tensor Archived::values(const at::Tensor& tensor) const {
  return make_view(read_storage(tensor), tensor.sizes(), tensor.strides(), tensor.storage_offset(),
                   tensor.scalar_type());
}

void Archived::materialise(const at::Tensor& tensor) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  // One operator can name the same storage twice.
  if (provider_of(tensor).get() != this) return;
  unbind(tensor.storage(), take_memory(read_storage(tensor)));
}

void require_unchanged(const InputFile& file) {
  if (!file.has_changed()) return;
  fail(
      "{} has changed, and a model still reads its weights from it. Load the model again. To "
      "replace such a file safely, write the new one beside it and rename that",
      file.path().string());
}

}  // namespace muster::core

#include "core/tensor/storage.h"

#include <ATen/EmptyTensor.h>

#include <atomic>

namespace muster::core {
namespace {

std::atomic<std::size_t> live_providers = 0;

// The provider rides in the context of the storage's data pointer. So finding it takes no table and
// no lock, and it dies with the storage.
using Context = std::shared_ptr<Provider>;
void delete_context(void* context) { delete static_cast<Context*>(context); }

// LibTorch 2.11 can forbid access to a storage's memory, but has no call to allow it again. An
// explicit instantiation may name a private member, which gives us the flag.
bool& access_is_forbidden(c10::StorageImpl& storage);
template <bool c10::StorageImpl::* Flag>
struct ExposeFlag {
  friend bool& access_is_forbidden(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct ExposeFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

// Nor can a data pointer change while its context stays, which other threads may be reading.
c10::detail::UniqueVoidPtr& owner_in(c10::DataPtr& pointer);
void*& address_in(c10::detail::UniqueVoidPtr& owner);
template <auto Owner, auto Address>
struct ExposeAddress {
  friend c10::detail::UniqueVoidPtr& owner_in(c10::DataPtr& pointer) { return pointer.*Owner; }
  friend void*& address_in(c10::detail::UniqueVoidPtr& owner) { return owner.*Address; }
};
template struct ExposeAddress<&c10::DataPtr::ptr_, &c10::detail::UniqueVoidPtr::data_>;

c10::DataPtr& data_pointer(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}

}  // namespace

Provider::Provider() { ++live_providers; }
Provider::~Provider() { --live_providers; }
bool Provider::any_alive() { return live_providers.load(std::memory_order_relaxed) > 0; }

at::Tensor make_hollow(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                       c10::Device device) {
  const std::size_t bytes =
      at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, device),
                       c10::GetAllocator(device.type()), /*resizable=*/true);
  return make_view(std::move(storage), sizes, strides, 0, dtype);
}

at::Tensor make_view(c10::Storage storage, at::IntArrayRef sizes, at::IntArrayRef strides,
                     std::int64_t offset, at::ScalarType dtype) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

void bind_provider(const c10::Storage& storage, std::shared_ptr<Provider> provider) {
  unbind(storage, {nullptr, new Context(std::move(provider)), &delete_context, storage.device()});
}

void lend(const c10::Storage& storage, void* memory) {
  address_in(owner_in(data_pointer(storage))) = memory;
  access_is_forbidden(*storage.unsafeGetStorageImpl()) = false;
}

void hollow_out(const c10::Storage& storage, const std::string& explanation) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(explanation);
  address_in(owner_in(data_pointer(storage))) = nullptr;
}

void unbind(const c10::Storage& storage, c10::DataPtr memory) {
  access_is_forbidden(*storage.unsafeGetStorageImpl()) = false;
  storage.set_data_ptr_noswap(std::move(memory));
}

c10::DataPtr take_memory(const c10::Storage& storage) {
  return storage.set_data_ptr(c10::DataPtr(nullptr, storage.device()));
}

void swap_memory(const c10::Storage& first, const c10::Storage& second) {
  std::swap(data_pointer(first), data_pointer(second));
  std::swap(access_is_forbidden(*first.unsafeGetStorageImpl()),
            access_is_forbidden(*second.unsafeGetStorageImpl()));
}

std::shared_ptr<Provider> provider_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (!storage) return nullptr;
  const Context* context = data_pointer(storage).cast_context<Context>(&delete_context);
  return context != nullptr ? *context : nullptr;
}

bool is_dispatched(const at::Tensor& tensor) {
  const std::shared_ptr<Provider> provider = provider_of(tensor);
  return provider && provider->is_dispatched();
}

void mark_changed(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

bool is_on(const at::Tensor& tensor, const c10::Storage& storage) {
  return tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl() == storage.unsafeGetStorageImpl();
}

bool fills_its_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

}  // namespace muster::core

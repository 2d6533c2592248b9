#include "runtime/c/boundary.h"

#include <ATen/DLConvertor.h>

#include "core/text.h"

namespace muster::c {
namespace {

thread_local std::string last_error;

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): only if not even a message can be allocated.
MusterStatus guarded(const char* function, const std::function<void()>& body) noexcept {
  try {
    body();
    return MUSTER_OK;
  } catch (const std::exception& error) {
    last_error = fmt::format("{}: {}", function, core::plain_message(error));
    const bool lacks_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
                              dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
                              last_error.find("can't allocate memory") != std::string::npos;
    return lacks_memory ? MUSTER_OUT_OF_MEMORY : MUSTER_ERROR;
  }
}

std::string text_of(const char* text, const char* name) { return &required(text, name); }

at::Tensor borrow(const DLManagedTensor* tensor, const char* name) {
  DLManagedTensor borrowed{.dl_tensor = required(tensor, name).dl_tensor};
  DLTensor& plain = borrowed.dl_tensor;
  if (plain.ndim < 0 || (plain.ndim > 0 && plain.shape == nullptr)) {
    fail("`{}` has {} dimensions, and no shape", name, plain.ndim);
  }
  if (plain.data == nullptr && std::count(plain.shape, plain.shape + plain.ndim, 0) == 0) {
    fail("`{}` has no data", name);
  }
  plain.data = static_cast<std::byte*>(plain.data) + std::exchange(plain.byte_offset, 0);
  return at::fromDLPack(&borrowed, [](void* /*data*/) {});
}

std::vector<at::Tensor> borrow(DLManagedTensor* const* tensors, int count, const char* name) {
  if (count < 0) fail("`count` is {}; it must be 0 or more", count);
  if (count > 0) required(tensors, name);
  std::vector<at::Tensor> borrowed;
  borrowed.reserve(count);
  for (int i = 0; i < count; ++i) {
    borrowed.push_back(borrow(tensors[i], fmt::format("{}[{}]", name, i).c_str()));
  }
  return borrowed;
}

}  // namespace muster::c

const char* muster_last_error() { return muster::c::last_error.c_str(); }

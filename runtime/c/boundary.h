#pragma once

#include <ATen/core/Tensor.h>
#include <muster/c_api.h>

#include <functional>

#include "base/fail.h"

// Between C's arguments and errors, and C++'s.
namespace muster::c {

/// Turns an exception into a status, and keeps its message behind the function's name.
MusterStatus guarded(const char* function, const std::function<void()>& body) noexcept;

template <typename T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail("`{}` is NULL", name);
  return *pointer;
}
std::string text_of(const char* text, const char* name);

/// On the caller's memory.
at::Tensor borrow(const DLManagedTensor* tensor, const char* name);
std::vector<at::Tensor> borrow(DLManagedTensor* const* tensors, int count, const char* name);

}  // namespace muster::c

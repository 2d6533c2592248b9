#pragma once

#include <ATen/core/Tensor.h>

// The dispatch keys that Muster puts on tensors or on threads. LibTorch has no operators for them.
namespace muster::core {

/// The key that LibTorch reserves for libraries such as this one. It is above autograd, and the
/// autograd engine carries it into the backward pass.
inline constexpr c10::DispatchKey kInterceptKey = c10::DispatchKey::DeferredInit;
/// For a `GradientGuard`, which must see an operator before the interceptor does.
inline constexpr c10::DispatchKey kGuardKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

/// Above the interceptor. `set_data` keeps it, and no view or shallow copy inherits it. Its
/// fallback only passes the call on. See Note [Adapters follow the weight].
inline constexpr c10::DispatchKey kAdapterKey = c10::DispatchKey::PythonTLSSnapshot;

/// Above all others, for the weights at which context parallelism slices a sequence. Its fallback
/// only passes the call on.
inline constexpr c10::DispatchKey kSequenceKey = c10::DispatchKey::PreDispatch;

/// Below autograd, for the rules of tensor and context parallelism. See Note [Sliced tensors].
inline constexpr c10::DispatchKey kSlicedKey = c10::DispatchKey::Fake;
/// Above autograd, for the few operators on a vocabulary whose backward pass must know of slices.
inline constexpr c10::DispatchKey kVocabularyKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

// See Note [Autocast follows the tensors].
inline constexpr c10::DispatchKey kBf16Key = c10::DispatchKey::AutocastIPU;
inline constexpr c10::DispatchKey kFp16Key = c10::DispatchKey::AutocastHPU;
inline constexpr c10::DispatchKeySet kPrecisionKeys({kBf16Key, kFp16Key});

/// The tensor's own, to be changed. Its shallow copies and most of its views inherit them.
inline c10::DispatchKeySet& keys_of(const at::Tensor& tensor) {
  // LibTorch lets only subclasses change them.
  struct Access : c10::TensorImpl {
    static auto& of(c10::TensorImpl* impl) { return impl->*(&Access::key_set_); }
  };
  return Access::of(tensor.unsafeGetTensorImpl());
}

}  // namespace muster::core

#pragma once

#include <dlfcn.h>

#include "base/fail.h"

// Note [Interposing LibTorch]
// A compiler turns `sgd.step()` into a direct call, so no wrapper or subclass can see it. Muster
// therefore defines a few of LibTorch's functions itself. The linker prefers those to the shared
// library's, as it does with a replacement for `malloc`. Each calls LibTorch's own, and adds
// nothing for an object that has no part in an accelerator's training.
namespace muster::core {

/// LibTorch's own definition of a function that Muster defines too, by its mangled name. That of a
/// member function takes the object first.
template <typename Function>
Function* original(const char* symbol) {
  void* address = dlsym(RTLD_NEXT, symbol);
  if (address == nullptr) {
    fail("no library of this program has {}; link it to LibTorch's shared libraries", symbol);
  }
  return reinterpret_cast<Function*>(address);
}

}  // namespace muster::core

#pragma once

#include <functional>

namespace muster {

/// Runs the body of `main` and returns its exit status. An exception becomes status 1 and one plain
/// message, with no stack dump; under `muster launch` it is shown once for the whole job.
/// It also lets an `Accelerator` replace LibTorch's CPU allocator and some CPU kernels with faster
/// ones.
[[nodiscard]] int run(const std::function<void()>& body) noexcept;

}  // namespace muster

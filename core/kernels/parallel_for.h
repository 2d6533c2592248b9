#pragma once

#include <cstdint>
#include <functional>

namespace muster::core {

/// Divides `count` items among LibTorch's threads, in runs of at least `grain`. The other threads
/// lack this one's autograd and autocast state, so `body` should work on memory and not on tensors.
///
/// `at::parallel_for` is a template that runs on one thread unless its caller is compiled with
/// OpenMP, and a second OpenMP runtime beside LibTorch's would compete with it for the cores.
void parallel_for(std::int64_t count, std::int64_t grain,
                  const std::function<void(std::int64_t begin, std::int64_t end)>& body);

}  // namespace muster::core

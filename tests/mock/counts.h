#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>

// What a piece of work would cost on a GPU, over all mock devices of this process.
namespace muster::test::mock {

struct Counts {
  /// How often a thread that computes on the default stream has waited for work that it did not
  /// know to be done: by `item()`, by a copy that blocks, or by asking an event.
  std::size_t host_waits = 0;
  /// Kernels and copies. A `_foreach` or `_fused` operator takes many tensors in each.
  std::size_t launches = 0;
  /// Calls of the back end.
  std::size_t collectives = 0;
  /// What this rank would send for those in a ring.
  std::size_t sent_bytes = 0;
  /// Bytes that went to or from the host on the default stream, which computes nothing meanwhile.
  std::size_t unoverlapped_bytes = 0;
  /// Threads beside the main one that used the current device before they had chosen one. Each
  /// could open a context on GPU 0.
  std::size_t stray_threads = 0;
};

/// The counts since the last call.
Counts take_counts();

// For the mock's own files.

void count_launches(std::size_t launches);
void count_collective(std::size_t sent_bytes);
/// The host waits until the current stream is idle.
void wait_for_stream();
/// Runs `copy`, which moves the values, as a GPU would.
void run_copy(const at::Tensor& source, const at::Tensor& destination, bool non_blocking,
              const std::function<void()>& copy);

}  // namespace muster::test::mock

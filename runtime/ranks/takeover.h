#pragma once

#include <memory>
#include <mutex>

#include "base/settings.h"

// What belongs to the whole process, and so to the program, is taken only on request and for a
// time.
namespace muster::detail {

/// Something that several jobs may want at once.
class Takeover {
 public:
  /// Calls `take` unless an earlier result still lives, and `give_back` when the last has gone.
  template <typename Take>
  std::shared_ptr<void> hold(const Take& take, void (*give_back)()) {
    const std::scoped_lock lock(mutex_);
    if (auto held = held_.lock()) return held;
    take();
    std::shared_ptr<void> held(this, [give_back](void* /*unused*/) { give_back(); });
    held_ = held;
    return held;
  }

 private:
  std::mutex mutex_;
  std::weak_ptr<void> held_;
};

// No other thread may run an operator while the results of these are made or dropped.
std::shared_ptr<void> take_cpu_allocator();
/// If they are taken already, the first choice stays.
std::shared_ptr<void> take_cpu_kernels(CpuMatmul choice);
std::shared_ptr<void> take_gpu_kernels();

/// Whether the program has handed the process to `muster::run`.
bool is_inside_run();

}  // namespace muster::detail

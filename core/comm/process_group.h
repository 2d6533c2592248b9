#pragma once

#include <functional>
#include <future>
#include <memory>
#include <utility>

#include "core/comm/collective.h"
#include "core/trace.h"

namespace muster::core {

inline constexpr std::string_view kWaitingName = "waiting for a collective";

/// A collective that is under way. It may be dropped unfinished.
class Work {
 public:
  Work() = default;
  explicit Work(std::function<void()> wait) : wait_(std::move(wait)) {}
  explicit Work(std::future<void> done) : wait_([shared = done.share()] { shared.get(); }) {}

  /// Throws if the collective failed. Waiting again, or for nothing, returns at once. On a device
  /// it is the current stream that waits, and not the host.
  void wait() {
    if (!wait_) return;
    const Traced traced(Activity::kWaiting, kWaitingName);
    std::exchange(wait_, nullptr)();
  }

  /// Work whose waiter also runs `finish`.
  Work then(std::function<void()> finish) && {
    return Work([first = std::move(wait_), finish = std::move(finish)] {
      if (first) first();
      finish();
    });
  }

  /// Work whose waiter also waits for `other`.
  Work with(Work other) && {
    return std::move(*this).then([second = std::move(other.wait_)] {
      if (second) second();
    });
  }

 private:
  std::function<void()> wait_;
};

/// How the ranks of a job exchange tensors.
///
/// Collectives run in the order in which they were started, which must be the same on all ranks. A
/// difference, a rank that ends and a time-out are all errors, after which every call fails.
class ProcessGroup {
 public:
  ProcessGroup(int rank, int size, c10::Device device)
      : rank_(rank), size_(size), device_(device) {}
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  virtual ~ProcessGroup() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// Where this rank computes.
  c10::Device device() const { return device_; }

  /// A flat tensor that collectives can use without copying it. Any other tensor on the device or
  /// on the CPU works too.
  virtual at::Tensor allocate(std::int64_t count, at::ScalarType dtype);
  /// The tensors must be left alone until the work has been waited for.
  virtual Work start(Collective op) = 0;
  /// Returns when it is done.
  virtual void run(Collective op) { start(std::move(op)).wait(); }
  /// The same, but on a device it is the current stream that waits, and not the host.
  void run_in_stream(Collective op) {
    device_.is_cpu() ? run(std::move(op)) : start(std::move(op)).wait();
  }
  /// For the normal end of the process, and never after an error. It may wait for the other ranks.
  virtual void leave() {}

 protected:
  /// Throws unless this process group can run it.
  void check(const Collective& op) const { op.check(size_, device_); }

 private:
  int rank_;
  int size_;
  c10::Device device_;
};

/// For a job of one rank.
std::unique_ptr<ProcessGroup> make_local_transport(c10::Device device);

}  // namespace muster::core

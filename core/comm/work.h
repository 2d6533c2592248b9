#pragma once

#include <functional>
#include <future>
#include <utility>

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

}  // namespace muster::core

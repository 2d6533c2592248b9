#include "core/trace.h"

#include <atomic>
#include <mutex>
#include <utility>

#include "base/fail.h"

namespace muster::core {
namespace {

struct Recording {
  std::atomic<bool> is_on = false;
  std::mutex mutex;
  std::vector<Span> spans;
};

/// Never destroyed: other threads may still run while the process exits.
Recording& recording() {
  static auto* const instance = new Recording;
  return *instance;
}

struct Waits {
  int depth = 0;
  std::chrono::steady_clock::time_point since;
  std::chrono::steady_clock::duration total{};
};
thread_local Waits waits;

bool is_tracing() { return recording().is_on.load(std::memory_order_relaxed); }

}  // namespace

void start_trace() {
  if (recording().is_on.exchange(true)) fail("a profile is being recorded already; end it first");
}

std::vector<Span> stop_trace() {
  const std::scoped_lock lock(recording().mutex);
  recording().is_on = false;
  return std::exchange(recording().spans, {});
}

std::chrono::steady_clock::duration time_spent_waiting() { return waits.total; }

Traced::Traced(Activity activity, std::string_view name)
    : is_recorded_(is_tracing()), is_wait_(activity == Activity::kWaiting) {
  if (is_wait_ && waits.depth++ == 0) waits.since = std::chrono::steady_clock::now();
  if (is_recorded_) span_ = {activity, std::string(name), std::chrono::steady_clock::now()};
}

Traced::~Traced() {
  if (is_wait_ && --waits.depth == 0) waits.total += std::chrono::steady_clock::now() - waits.since;
  if (!is_recorded_) return;
  span_.end = std::chrono::steady_clock::now();
  const std::scoped_lock lock(recording().mutex);
  if (is_tracing()) recording().spans.push_back(std::move(span_));
}

}  // namespace muster::core

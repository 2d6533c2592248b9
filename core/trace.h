#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// A record of what this process's threads spend their time on.
namespace muster::core {

enum class Activity : std::uint8_t {
  kOperator,
  kBackward,
  kOptimizer,
  kData,
  /// A collective is running.
  kCommunication,
  /// The training thread does nothing but wait for one.
  kWaiting,
  /// A pass of one micro-batch through one stage of a pipeline.
  kStage,
  /// A kernel or a copy is running on the GPU.
  kDevice,
};

struct Span {
  Activity activity = Activity::kOperator;
  std::string name;
  std::chrono::steady_clock::time_point start;
  std::chrono::steady_clock::time_point end;
  /// For `kDevice`.
  std::int64_t stream = 0;
};

/// Throws if a trace is being recorded already.
void start_trace();
std::vector<Span> stop_trace();

/// How long this thread has spent in `Activity::kWaiting`, with or without a trace.
std::chrono::steady_clock::duration time_spent_waiting();

/// Records its own lifetime. It costs next to nothing while there is no trace.
class Traced {
 public:
  Traced(Activity activity, std::string_view name);
  Traced(const Traced&) = delete;
  Traced& operator=(const Traced&) = delete;
  ~Traced();

 private:
  bool is_recorded_;
  bool is_wait_;
  Span span_;
};

}  // namespace muster::core

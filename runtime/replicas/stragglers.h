#pragma once

#include <chrono>
#include <cstdint>

#include "runtime/ranks/job.h"

namespace muster::detail {

/// Names a CPU rank that keeps the others waiting step after step. All ranks take equally long for
/// a step, so what tells is the part of it that each does not spend waiting.
class Stragglers {
 public:
  explicit Stragglers(const Job& job) : job_(job) {}

  /// Collective.
  void note_step();

 private:
  /// On a clock that stands still while this thread waits for other ranks.
  static std::chrono::steady_clock::time_point busy_now();

  const Job& job_;
  std::uint64_t steps_ = 0;
  // Of the present window of steps.
  std::chrono::steady_clock::time_point start_;
  std::size_t examples_ = 0;
  /// In a row, for this rank.
  int slow_windows_ = 0;
  bool has_spoken_ = false;
};

}  // namespace muster::detail

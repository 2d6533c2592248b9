#pragma once

#include <utility>

namespace muster::detail {

/// While it lives, this thread's calls of optimizers and schedulers are Muster's own, or those of
/// the optimizer that it is stepping, and go straight to LibTorch. See Note [Interposing LibTorch].
class OwnCall {
 public:
  /// `false` hands the thread back to the program, as for a closure.
  explicit OwnCall(bool is_own = true) : outer_(std::exchange(is_active_, is_own)) {}
  OwnCall(const OwnCall&) = delete;
  OwnCall& operator=(const OwnCall&) = delete;
  ~OwnCall() { is_active_ = outer_; }

  static bool is_active() { return is_active_; }

 private:
  static inline thread_local bool is_active_ = false;
  bool outer_;
};

}  // namespace muster::detail

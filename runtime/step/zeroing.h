#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "runtime/step/step_state.h"

namespace muster::detail {

/// Decides when one optimizer's `zero_grad` takes effect, so that a loop written for one batch a
/// step means the same with several. The decisions are alike on all ranks.
class Zeroing {
 public:
  // `gradients` counts those that this optimizer's parameters have had. Ranks may differ in it.

  /// Before a pass that is in no window, and before a window's first batch.
  void start_afresh();
  /// A window has its first batch, and waits for more.
  void open_window(const StepState& now, std::uint64_t gradients);
  bool is_collecting() const { return collecting_.has_value(); }
  /// For `zero_grad`, which `clear_now` does.
  void ask(std::function<void()> clear_now, const StepState& now, std::uint64_t gradients);
  /// For each call of `step`, also those that do nothing. Throws if the window has taken in
  /// gradients that the program meant to throw away.
  void before_step(const StepState& now, std::uint64_t gradients);

 private:
  enum class Gradients : std::uint8_t {
    kInUse,
    /// A step has used them.
    kSpent,
    /// The program has asked to clear them, which waits for the window's end.
    kToBeCleared,
  };

  struct Collecting {
    std::uint64_t passes_at_start = 0;
    /// `gradients` at the last call of `step`, or at the start.
    std::uint64_t gradients_for_steps = 0;
    bool has_idle_step = false;
    bool would_have_discarded = false;
    /// The passes at a call after a pass in the window's last batch.
    std::optional<std::uint64_t> passes_at_last_call{};
  };

  void clear();

  /// Empty until the program has asked once.
  std::function<void()> clear_;
  /// From the start of a window until the step that uses it.
  std::optional<Collecting> collecting_;
  Gradients gradients_ = Gradients::kInUse;
};

}  // namespace muster::detail

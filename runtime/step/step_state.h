#pragma once

#include <cstdint>
#include <functional>

namespace muster::detail {

/// Where an accelerator's training step stands. It is alike on all ranks, and knows no tensor.
///
///                       begin_batch                   end_batch
///     kBetweenWindows --------------> kEarlyBatch <--------------> kBetweenBatches
///         |     ^                                    begin_batch          |
///         |     | end_batch                                               |
///         +--> kLastBatch <-----------------------------------------------+
///                             begin_batch, for the window's last
///
/// `close_window` leads from the two phases on the right to the two on the left.
class StepState {
 public:
  enum class Phase : std::uint8_t { kBetweenWindows, kEarlyBatch, kBetweenBatches, kLastBatch };
  /// It grows with each backward pass, be it the loss's own or one that gives this rank nothing.
  using PassCounter = std::function<std::uint64_t()>;

  StepState(int window_steps, PassCounter passes);

  Phase phase() const { return phase_; }
  /// Whether a window has batches, and waits for more.
  bool window_is_open() const {
    return phase_ == Phase::kEarlyBatch || phase_ == Phase::kBetweenBatches;
  }
  /// Whether a result of `accumulate` lives.
  bool is_in_batch() const { return phase_ == Phase::kEarlyBatch || phase_ == Phase::kLastBatch; }
  int window_steps() const { return window_steps_; }
  /// Those of the window that is open, or else of the last one.
  int batches() const { return batches_; }
  /// Whether the batch that comes next would fill its window.
  bool is_one_batch_short() const { return (window_is_open() ? batches_ : 0) + 1 == window_steps_; }
  /// Whether a window of several batches has begun, and its last has not ended.
  bool is_accumulating() const { return window_is_open() || (is_in_batch() && batches_ > 1); }
  /// The same, and its last backward pass is still to come.
  bool awaits_batch() const { return window_is_open() || (is_accumulating() && !batch_has_pass()); }
  bool has_had_batch() const { return batches_ > 0; }

  std::uint64_t passes() const { return passes_(); }
  std::uint64_t passes_at_window_start() const { return passes_at_window_start_; }
  bool batch_has_pass() const { return is_in_batch() && passes() != passes_at_batch_start_; }
  /// Whether a pass has come since gradients were last used.
  bool has_unspent_pass() const { return passes() != passes_at_use_; }
  /// Whether the window has begun with gradients that no step had used.
  bool has_pass_before_window() const { return has_pass_before_window_; }

  bool is_under_no_sync() const { return no_sync_depth_ > 0; }
  /// Whether `no_sync` has had a pass since gradients were last used.
  bool has_kept_back() const { return has_kept_back_; }
  /// Whether gradients are being added up for a step.
  bool has_unused_gradients() const { return window_is_open() || has_kept_back_; }

  // The events.

  /// Throws while a window is open.
  void set_window_steps(int steps);
  /// Before a window's first batch, and before a pass that is in no window.
  void start_window(bool has_unused_gradients);
  void begin_batch(bool is_last);
  void end_batch();
  void close_window();
  void note_pass() { has_kept_back_ |= is_under_no_sync(); }
  /// An optimizer has been asked to step, or to clear its gradients.
  void note_use();
  void enter_no_sync() { ++no_sync_depth_; }
  void leave_no_sync();

 private:
  PassCounter passes_;
  Phase phase_ = Phase::kBetweenWindows;
  int window_steps_ = 1;
  int batches_ = 0;
  int no_sync_depth_ = 0;
  bool has_kept_back_ = false;
  bool has_pass_before_window_ = false;
  std::uint64_t passes_at_window_start_ = 0;
  std::uint64_t passes_at_batch_start_ = 0;
  std::uint64_t passes_at_use_ = 0;
};

}  // namespace muster::detail

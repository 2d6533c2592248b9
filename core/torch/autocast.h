#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <optional>

namespace muster::core {

/// What this thread's autocast computes in on that kind of device. Empty: it is off.
std::optional<c10::ScalarType> autocast_type(c10::DeviceType device);
/// Whether one of autocast's rules is casting an operator's arguments, under an `AutocastScope`.
bool is_in_autocast_rule(c10::DeviceType device);
/// Also switches off autocast's cache, which would keep weights from before an optimizer's step.
void set_autocast_type(c10::DeviceType device, std::optional<c10::ScalarType> dtype);

/// Gives that kind of device the CPU's rule for the losses that CUDA's autocast refuses, or would
/// take in half precision. Python programs compute their loss outside autocast, but here it
/// follows a model's results into it. Call it while no other thread runs an operator.
void autocast_losses_to_float32(c10::DeviceType device);

struct AutocastState {
  /// That of `autocast_type`.
  std::optional<c10::ScalarType> dtype;
  /// See Note [Autocast follows the tensors].
  bool heeds_models = false;

  static AutocastState of_this_thread(c10::DeviceType device);
};

class AutocastScope {
 public:
  /// With no type, it switches off the autocast that models' tensors carry too.
  AutocastScope(c10::DeviceType device, std::optional<c10::ScalarType> dtype);
  AutocastScope(c10::DeviceType device, const AutocastState& state);
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope();

 private:
  c10::DeviceType device_;
  AutocastState outer_;
  /// A thread has one even while its autocast is off.
  c10::ScalarType outer_dtype_;
  bool had_cache_;
  bool has_switched_models_;
  bool outer_was_on_ = false;
};

}  // namespace muster::core

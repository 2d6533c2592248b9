#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <optional>

namespace muster::core {

/// What this thread's autocast computes in on that kind of device. Empty: it is off.
std::optional<c10::ScalarType> autocast_type(c10::DeviceType device);
/// Also switches off autocast's cache, which would keep weights from before an optimizer's step.
void set_autocast_type(c10::DeviceType device, std::optional<c10::ScalarType> dtype);

/// Gives that kind of device the CPU's rule for the losses that CUDA's autocast refuses, or would
/// take in half precision. Python programs compute their loss outside autocast, but here it covers
/// the whole thread. Call it once, while no other thread runs an operator.
void autocast_losses_to_float32(c10::DeviceType device);

class AutocastScope {
 public:
  AutocastScope(c10::DeviceType device, std::optional<c10::ScalarType> dtype);
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope();

 private:
  c10::DeviceType device_;
  std::optional<c10::ScalarType> outer_type_;
  bool had_cache_;
};

}  // namespace muster::core

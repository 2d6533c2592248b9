#include "core/torch/autocast.h"

#include <ATen/autocast_mode.h>

namespace muster::core {

std::optional<c10::ScalarType> autocast_type(c10::DeviceType device) {
  if (!at::autocast::is_autocast_enabled(device)) return std::nullopt;
  return at::autocast::get_autocast_dtype(device);
}

void set_autocast_type(c10::DeviceType device, std::optional<c10::ScalarType> dtype) {
  at::autocast::set_autocast_enabled(device, dtype.has_value());
  if (!dtype) return;
  at::autocast::set_autocast_dtype(device, *dtype);
  at::autocast::set_autocast_cache_enabled(false);
}

AutocastScope::AutocastScope(c10::DeviceType device, std::optional<c10::ScalarType> dtype)
    : device_(device),
      outer_type_(autocast_type(device)),
      had_cache_(at::autocast::is_autocast_cache_enabled()) {
  set_autocast_type(device, dtype);
}

AutocastScope::~AutocastScope() {
  set_autocast_type(device_, outer_type_);
  at::autocast::set_autocast_cache_enabled(had_cache_);
}

}  // namespace muster::core

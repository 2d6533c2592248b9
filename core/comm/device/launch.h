#pragma once

#include "core/comm/device/backends.h"

namespace muster::core::device {

/// Puts a collective, whose tensors are on the device, on the current stream. It cannot finish on
/// any rank before all ranks of the group have launched it.
void launch(c10d::Backend& backend, c10::Device device, const Collective& op);

}  // namespace muster::core::device

#pragma once

#include "core/comm/collective.h"

namespace c10d {
class Backend;
}  // namespace c10d

namespace muster::core::device {

/// Puts a collective, whose tensors are on the device, on the current stream. It cannot finish on
/// any rank before all ranks have launched it.
void launch(c10d::Backend& backend, c10::Device device, const Collective& op);

}  // namespace muster::core::device

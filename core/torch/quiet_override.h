#pragma once

#include <c10/util/Exception.h>

namespace muster::core {

/// LibTorch warns when a kernel is replaced. While this lives, that is the purpose.
class QuietOverride final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace muster::core

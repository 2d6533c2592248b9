#pragma once

#include <muster/big_model.h>

namespace muster::offload {

/// Checks all that it can before it changes the model. `weights` may be null.
void dispatch(ModuleRef model, const DeviceMap& map, const PrepareOptions* weights,
              const DispatchOptions& options);

}  // namespace muster::offload

#pragma once

#include <muster/accelerator.h>
#include <muster/device_map.h>

#include "apps/infer/arguments.h"

namespace muster::infer {

/// Where a model's weights go: by a device map, or else as the launcher's settings say.
class Placement {
 public:
  /// Makes the plan, and prints it if asked to. It reads no weights.
  Placement(Accelerator& accelerator, ModuleRef model, const Arguments& arguments);

  /// Collective. Puts the weights in their places. A model file may bring its own.
  void load(PrepareOptions weights) const;
  /// Where the model's inputs belong.
  c10::Device device() const;

 private:
  Accelerator& accelerator_;
  ModuleRef model_;
  const Arguments& arguments_;
  /// Empty: `Accelerator::prepare` places it.
  DeviceMap map_;
};

}  // namespace muster::infer

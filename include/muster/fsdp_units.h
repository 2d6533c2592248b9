#pragma once

#include <muster/module_ref.h>

#include <string>
#include <vector>

namespace muster {

/// Parameters that FSDP all-gathers and reduce-scatters together.
struct FsdpUnit {
  /// The path of its module, or of its first and last. Empty for the root unit.
  std::string name;
  /// A tied parameter is in the unit of its first name alone.
  std::vector<at::Tensor> parameters;
};

/// The units that FSDP chooses where the settings name no class and no size. The last is the root
/// unit, which has what no other took. It needs only shapes, so the model may be empty.
std::vector<FsdpUnit> automatic_fsdp_units(ModuleRef model);

}  // namespace muster

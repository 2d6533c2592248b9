#include <muster/fsdp_units.h>

#include "fsdp/unit_plan.h"
#include "runtime/models/torchscript.h"

namespace muster {

std::vector<FsdpUnit> automatic_fsdp_units(ModuleRef model) {
  return fsdp::plan_units(
      model.script() != nullptr ? *detail::mirror_of(*model.script()) : model.get(), {});
}

}  // namespace muster

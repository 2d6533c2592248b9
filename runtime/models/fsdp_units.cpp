#include <muster/fsdp_units.h>

#include "fsdp/unit_plan.h"

namespace muster {

std::vector<FsdpUnit> automatic_fsdp_units(ModuleRef model) {
  return fsdp::plan_units(model.get(), {});
}

}  // namespace muster

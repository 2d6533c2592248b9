#pragma once

#include <optional>

#include "offload/plan/survey.h"

// Note [Accelerate's rules]
// People bring budgets that they have tuned in Python, and expect the same map from them. So these
// functions decide as Accelerate does, even where it miscounts: a bool is a bit, `dtype` never
// widens, and a tied tensor counts only under its first name. What they return is a proposal, which
// the planner measures truly and replaces if it does not fit.
namespace muster::offload {

/// Always complete. None where Accelerate loses track of a tied parameter, and raises.
std::optional<DeviceMap> propose_map(const Survey& survey, const MaxMemory& budgets,
                                     const ClassNames& whole);

/// `is_measured` says that the budgets are the machine's free memory, and not the user's own.
MaxMemory balance(const Survey& survey, MaxMemory budgets, const ClassNames& whole, bool low_zero,
                  bool is_measured);

/// Replaces two or more keys that are all of a module, and agree, by that module's.
void merge_keys(DeviceMap& map, const Part& part);

}  // namespace muster::offload

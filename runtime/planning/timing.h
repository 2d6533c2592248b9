#pragma once

#include "runtime/planning/peak.h"

namespace muster::planning {

/// The seconds for a row, at nominal rates that serve only to put candidates in order. `shares` are
/// of `trace`, and the candidate's passes have `scale` times its tokens.
double seconds_per_row(const Candidate& candidate, const ModelBytes& bytes,
                       double optimizer_tensors, const StepTrace& trace, const StepShares& shares,
                       double scale);

}  // namespace muster::planning

#pragma once

#include "offload/plan/survey.h"

namespace muster::offload {

/// Lowers the budgets of the GPUs, so that the fullest holds as little as it can. `low_zero` first
/// leaves the first GPU only what the others cannot hold. If the model does not fit them, each
/// keeps its budget.
MaxMemory balance(const Survey& survey, MaxMemory budgets, const ClassNames& whole, bool low_zero);

/// Fills each place up to its share, and then moves layers on until every budget holds by
/// Note [What a budget covers]. Layers that share memory stay together. If the budgets cannot hold,
/// returns the map that came closest.
DeviceMap fit_map(const Survey& survey, const MaxMemory& shares, const MaxMemory& budgets,
                  const ClassNames& whole, bool offload_buffers);

}  // namespace muster::offload

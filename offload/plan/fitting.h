#pragma once

#include "offload/plan/survey.h"

namespace muster::offload {

/// Fills each place up to its share, and then moves layers on until every budget holds by
/// Note [What a budget covers]. Layers that share memory stay together. If the budgets cannot hold,
/// returns the map that came closest.
DeviceMap fit_map(const Survey& survey, MaxMemory shares, const MaxMemory& budgets,
                  const ClassNames& whole, bool offload_buffers);

}  // namespace muster::offload

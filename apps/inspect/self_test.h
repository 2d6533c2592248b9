#pragma once

namespace muster::inspect {

/// One rank of `muster test`. Rank 0 prints the results of all, and all throw if one is wrong.
void run_self_test();

}  // namespace muster::inspect

#pragma once

#include "core/tensor/operator_call.h"

// Decides which operators go on the tape instead of running. Running one is always right and only
// costs memory, so whatever cannot be recorded runs. See Note [Deferred tensors].
namespace muster::core {

/// Whether this thread is inside `init_empty_weights`.
bool is_constructing();

/// Records what people do to an empty model before preparing it: initialising, casting, scaling,
/// cloning and making optimizer state. Returns true if it ended the call.
bool record_after_construction(OperatorCall& call);

}  // namespace muster::core

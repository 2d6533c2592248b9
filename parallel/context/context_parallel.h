#pragma once

#include <memory>
#include <vector>

#include "core/layout/sliced_tensor.h"

// Note [Where a sequence is sliced]
// All ranks of a context-parallel group read the same batch. An embedding or a linear layer of the
// model that is given [rows, length, ...] computes only this rank's positions, and its result is a
// sliced tensor of the whole shape. See Note [Sliced tensors]. So positions, masks and labels are
// those of one process, and an operator that mixes positions all-gathers them, after which the next
// linear layer slices them again. Attention alone goes round a ring instead.
namespace muster::cp {

/// While the result lives, the layers with these weights divide their sequences among `ranks`.
std::shared_ptr<void> slice_sequences_at(const std::vector<at::Tensor>& weights,
                                         core::ProcessGroup& ranks);

/// How the ranks divide that many positions. Empty if they are too few.
std::optional<core::Slicing> sequence_slicing(core::ProcessGroup& ranks, std::int64_t dim,
                                              std::int64_t length);

}  // namespace muster::cp

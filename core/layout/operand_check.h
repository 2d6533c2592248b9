#pragma once

#include "core/layout/sliced_storage.h"

// The ranks of a model-parallel group must compute on the same values. If a program gave each its
// own rows, or its own random numbers, their slices would not belong together.
namespace muster::core {

/// Collective. Whether all ranks have the same, but for rounding.
bool is_alike(const at::Tensor& whole, ProcessGroup& ranks);
/// Collective. Throws unless all ranks of `user`'s group have the same, but for rounding.
void require_same_on_all_ranks(const at::Tensor& whole, const SlicedStorage& user);

/// The same for the first operands after `start_spot_checks`, and for a few of the later ones.
void spot_check_operand(const at::Tensor& whole, const SlicedStorage& user);
void start_spot_checks();

}  // namespace muster::core

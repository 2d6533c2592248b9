#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

#include "core/comm/process_group.h"

// Note [The ranks' random streams]
// Ranks that were given one seed draw the same numbers, which weights and a data split need. For
// dropout they must not. So at the first sign of training the streams *part*: each rank but 0 takes
// a new seed, made of its generator's state and its number. That needs no communication, so it may
// happen inside any operator. A new seed from the program joins the streams until the next sign.
namespace muster::detail::random_streams {

// `readers` are the data-parallel ranks of a job. A process has one stream, however many it is in.

/// A sign of training. It does nothing in a backward pass, which may repeat earlier draws.
void part(core::ProcessGroup& readers);
/// The same among the readers that were named last.
void part();
/// The same for a batch, which may only be looked at. If nothing was drawn or trained by the time
/// that all results are dropped, the streams are joined again.
[[nodiscard]] std::shared_ptr<void> part_for_batch(core::ProcessGroup& readers);

/// Collective. Ranks whose streams have parted go on with rank 0's, and ranks that have a seed of
/// their own will keep it. The next forward pass on this thread is a sign.
void join(core::ProcessGroup& readers);
/// Collective. The ranks of a model-parallel group go on with the first one's numbers. They count
/// as one rank in all of the above.
void tie_model_parallel_ranks(core::ProcessGroup& group);
/// The seed that this rank has just been given is its own.
void keep(std::uint64_t seed);

/// For a checkpoint, beside the states of the generators.
at::Tensor state(core::ProcessGroup& readers);
/// After those have been set. Collective if it is undefined, for a checkpoint that has none.
void set_state(core::ProcessGroup& readers, const at::Tensor& saved);

}  // namespace muster::detail::random_streams

#pragma once

#include <ATen/core/Generator.h>

// A stock data loader is a template, but its samplers are in LibTorch's library, where Muster can
// see them. See Note [Interposing LibTorch].
namespace muster::core {

/// `listener` is called, on the thread that asked, whenever a sampler has been asked for a batch.
void call_after_sampling(void (*listener)(bool gave_batch));

/// A `RandomSampler` draws each new order from what `source` gives, unless that is undefined.
void shuffle_samplers_with(at::Generator (*source)());

}  // namespace muster::core

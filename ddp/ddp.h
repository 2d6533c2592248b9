#pragma once

#include "core/comm/communicator.h"
#include "core/model/strategy.h"

namespace muster::ddp {

/// Every rank holds the whole model. Gradients live in flat buckets, each of which is averaged as
/// soon as it is complete, while the backward pass goes on.
std::shared_ptr<core::Strategy> make_strategy(core::Communicator& communicator,
                                              std::vector<at::Tensor> parameters,
                                              std::size_t bucket_bytes);

}  // namespace muster::ddp

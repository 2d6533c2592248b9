#pragma once

#include "core/comm/process_group.h"
#include "core/model/strategy.h"

namespace muster::ddp {

struct Options {
  std::size_t bucket_bytes = 0;
  /// Empty: gradients travel in their own type.
  std::optional<at::ScalarType> reduce_dtype{};
  /// Whether all buckets wait for the end of the pass that starts. That keeps them from coming
  /// between other collectives, at places that would depend on what each rank has used.
  std::function<bool()> reduces_last = [] { return false; };
};

/// Every rank holds the whole model. Gradients live in flat buckets, each of which is averaged as
/// soon as it is complete, while the backward pass goes on.
std::shared_ptr<core::Strategy> make_strategy(core::ProcessGroup& process_group,
                                              std::vector<at::Tensor> parameters,
                                              const Options& options);

}  // namespace muster::ddp

#pragma once

#include "core/model/named_tensors.h"
#include "core/model/strategy.h"

// Note [Parameters of other stages]
// Every rank has all of a pipeline's modules, but the parameters of other stages are hollow. To
// optimizers and checkpoints each is a shard with no elements, which has a gradient whenever the
// stage that holds it has one. So all ranks have the same optimizer's state, in name.
namespace muster::pp {

struct StagedParameter {
  core::ModelTensor source;
  /// Its `stages` tell who holds it.
  core::Layout layout;
};

/// Frees the memory of a parameter that this rank does not hold.
void leave_to_other_stage(const StagedParameter& parameter, c10::Device device);

/// For those of the model's `parameters` that this rank does not hold, in their order. It must come
/// after the strategies of the rest. See Note [Parameters of other stages].
std::shared_ptr<core::Strategy> make_strategy(core::ProcessGroup& world,
                                              const std::vector<StagedParameter>& parameters);

/// Collective among the ranks of a pipeline, of which the first that holds the parameter must have
/// its values at hand. All have them for as long as the result lives.
std::shared_ptr<void> hold_on_all_stages(core::ProcessGroup& ranks, const at::Tensor& parameter,
                                         const core::Layout& layout);

}  // namespace muster::pp

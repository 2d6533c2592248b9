#pragma once

#include "runtime/models/prepared_models.h"
#include "runtime/optim/records.h"
#include "runtime/optim/state/state_store.h"

// Steps of some of an optimizer's tensors, or of pieces of them. They are the optimizer's own,
// which for their length sees nothing else in its groups.
namespace muster::detail {

/// Whether it is one of LibTorch's that treat each element by itself.
bool can_step_in_parts(const torch::optim::Optimizer& optimizer);

/// Where an optimizer has a tensor.
struct GroupPlace {
  std::size_t group = 0;
  /// Counted over all groups.
  std::size_t index = 0;
};
std::vector<GroupPlace> places_in(const torch::optim::Optimizer& optimizer);

StateStore::Draws draws_for(const PreparedModels& models, const OptimizerRecord& record,
                            const at::Tensor& stepped, std::size_t index);
/// What the state of all its trainable tensors takes on disk.
std::size_t disk_bytes_of(const StateStore& store, torch::optim::Optimizer& optimizer);

/// Steps that tensor alone, under `OwnCall`.
void step_tensor(const PreparedModels& models, StateStore& store, const OptimizerRecord& record,
                 GroupPlace place);
/// The same for each that has a gradient.
void step_each_tensor(const PreparedModels& models, StateStore& store,
                      const OptimizerRecord& record);

}  // namespace muster::detail

#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

// LibTorch's schedulers cannot be saved, and keep their state to themselves.
namespace muster::core {

unsigned& step_count_of(torch::optim::LRScheduler& scheduler);

struct PlateauFields {
  float& best;
  int& bad_epochs;
  int& cooldown_left;
  int& epoch;
};

PlateauFields fields_of(torch::optim::ReduceLROnPlateauScheduler& scheduler);

}  // namespace muster::core

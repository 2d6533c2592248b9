#pragma once

#include "apps/train/task.h"

// How the rows are cut into steps, and those into a rank's batches.
namespace muster::train {

using Loader = DataLoader<TensorMap>;

/// Of which only the first `real_rows` count.
struct Rows {
  TensorMap tensors;
  std::int64_t real_rows = 0;
};

/// Collective.
Loader training_loader(Accelerator& accelerator, const Dataset& dataset,
                       const Arguments& arguments);
Loader held_out_loader(Accelerator& accelerator, const Dataset& dataset,
                       const Arguments& arguments);

std::int64_t steps_of_an_epoch(const Accelerator& accelerator, const Loader& loader,
                               const Arguments& arguments);

/// The batches of a window that the loader's present one makes. That is one, but a share of a
/// global batch makes the whole window.
std::vector<Rows> parts_of(const TensorMap& batch, const Loader& loader,
                           const Accelerator& accelerator, const Arguments& arguments);

/// The numbers of rows that a model is given in a pass over so many, or only before its last batch.
std::set<std::int64_t> batch_sizes(const Accelerator& accelerator, const Arguments& arguments,
                                   std::int64_t rows, bool reaches_end);

}  // namespace muster::train

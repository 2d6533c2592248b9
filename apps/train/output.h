#pragma once

#include "apps/train/task.h"

// What a run leaves behind.
namespace muster::train {

/// On rank 0, before training. Throws if an output could not be written, or would cost a file.
void require_writable_outputs(const Task& task, const Arguments& arguments);
/// Collective. Writes --output: the model, or its adapters.
void save_output(Accelerator& accelerator, Task& task, const Arguments& arguments);

void print_removed(const std::vector<std::filesystem::path>& files);

}  // namespace muster::train

#pragma once

#include "launcher/config/document.h"

namespace muster::configuration {

/// DeepSpeed's. A step's rows are those of a batch, times the ranks, times the accumulation steps.
struct BatchSizes {
  Entry step_rows;
  Entry batch_rows;

  /// Gives the layer the accumulation steps that follow. Throws if none do, or if it has others.
  void fit_accumulation(int ranks, Layer& layer, Warnings& warnings) const;
};

}  // namespace muster::configuration

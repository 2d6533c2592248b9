#pragma once

#include <unordered_set>

#include "core/comm/process_group.h"
#include "parallel/pipeline/balance.h"
#include "parallel/pipeline/timetable.h"

namespace muster::pp {

/// One rank's view of a pipeline.
struct Stages {
  const Layers* layers = nullptr;
  Cuts cuts;
  /// Those of the pipeline, and those that divide a sequence.
  core::ProcessGroup* ranks = nullptr;
  core::ProcessGroup* context = nullptr;
  /// The parameters that this rank trains.
  std::unordered_set<const void*> own{};

  int count() const { return static_cast<int>(cuts.size()) - 1; }
};

struct Microbatch {
  TensorMap inputs;
  /// What its loss is multiplied by in the backward pass.
  double factor = 0;
};

/// What a pass through the pipeline runs with.
struct Surroundings {
  /// Round each forward pass, which it is given.
  std::function<void(const ScheduleAction&, const std::function<void()>&)> around_forward;
  /// After each action, before anything is sent or received.
  std::function<void()> after_action;
};

/// Collective. Carries out this rank's timetable. On the last stage, returns what the layers have
/// left of each micro-batch; with gradients on, that is its loss alone.
std::vector<TensorMap> run_stages(const Stages& stages, const Timetable& timetable,
                                  const std::vector<Microbatch>& microbatches,
                                  const Surroundings& surroundings);

/// Collective. Gives all ranks the last stage's values.
TensorMap share_results(const Stages& stages, const TensorMap& values);

}  // namespace muster::pp

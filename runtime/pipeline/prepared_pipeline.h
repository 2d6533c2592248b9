#pragma once

#include <muster/pipeline.h>

#include "core/torch/autocast.h"
#include "parallel/pipeline/stage_runner.h"
#include "runtime/step/training.h"

namespace muster::detail {

/// What stands behind a `Pipeline`: it cuts batches, and runs the stages as a pass of its training.
class PreparedPipeline {
 public:
  /// Collective. Prepares the model.
  PreparedPipeline(const std::shared_ptr<Training>& training, ModuleRef model, Layers layers,
                   const PrepareOptions& options, PipelineOptions pipeline);
  PreparedPipeline(const PreparedPipeline&) = delete;
  PreparedPipeline& operator=(const PreparedPipeline&) = delete;

  // As in `Pipeline`.
  at::Tensor step(const TensorMap& batch, double factor);
  TensorMap forward(const TensorMap& batch, bool is_one_microbatch);
  double weight(const TensorMap& batch) const;
  std::vector<std::string> stages() const;

 private:
  /// A batch, cut. Micro-batches past those that have rows only keep the replicas in step.
  struct Parts {
    /// Their factors are those by which their losses add up to the batch's.
    std::vector<pp::Microbatch> microbatches;
    std::vector<std::int64_t> rows;
    double weight = 0;
  };

  std::shared_ptr<Training> training() const;
  Parts cut(const TensorMap& batch) const;
  /// Collective. Makes sure that all stages have this batch, and all replicas as many
  /// micro-batches.
  void agree_on(const TensorMap& batch, Parts& parts, bool is_cut);
  const pp::Timetable& timetable_for(int microbatches, bool trains);
  /// Collective. `autocast` is that of the program's call.
  std::vector<TensorMap> run(const std::vector<pp::Microbatch>& microbatches,
                             const core::AutocastState& autocast);
  /// Collective. Joins the last stage's results, and gives them to all.
  TensorMap join(const Parts& parts, const std::vector<TensorMap>& results) const;

  std::weak_ptr<Training> training_;
  Layers layers_;
  PipelineOptions options_;
  pp::Stages stages_;
  /// One of the model's, by which to tell that it is still prepared.
  at::Tensor witness_;
  std::map<std::pair<int, bool>, pp::Timetable> timetables_;
  /// Those that this rank must not change.
  TensorMap others_buffers_;
  std::uint64_t calls_ = 0;
  std::uint64_t steps_ = 0;
};

}  // namespace muster::detail

#pragma once

#include <muster/layers.h>
#include <muster/schedule.h>

#include <memory>

namespace muster {

namespace detail {
class PreparedPipeline;
}  // namespace detail

/// What is left empty follows the launcher's settings. Fill it by field name.
struct PipelineOptions {
  /// The parts into which a batch's rows are cut. A batch with fewer rows has one for each.
  std::optional<int> microbatches{};
  /// The names of the layers at which the stages after the first begin. Each rank must get the same
  /// number of stages. By default Muster balances their costs.
  std::vector<std::string> cuts{};
  /// The order of the passes.
  std::optional<ScheduleKind> schedule{};
  /// A schedule of your own, in place of that.
  std::function<Schedule(int ranks, int stages, int microbatches)> make_schedule{};
};

/// A model whose layers lie on several ranks, or all on one. It is a handle, and cheap to copy.
///
/// All ranks of a pipeline give it the same batch. That has a row for each example in each of its
/// tensors, but for those of no dimension, which every micro-batch gets.
class Pipeline {
 public:
  /// Use `Accelerator::prepare_pipeline`.
  explicit Pipeline(std::shared_ptr<detail::PreparedPipeline> prepared)
      : prepared_(std::move(prepared)) {}

  /// Collective. Runs the forward and backward passes of all micro-batches, and takes the place of
  /// `Accelerator::backward` of the batch's loss times `factor`. Returns that loss, without the
  /// factor, on all stages.
  at::Tensor step(const TensorMap& batch, double factor = 1) const;

  /// Collective. Runs the forward passes alone, with no gradients, and gives all stages what the
  /// layers have left. Rows are joined, integers added up, and other scalars combined as losses
  /// are. With `is_one_microbatch` the batch is not cut, and may have any shapes.
  TensorMap forward(const TensorMap& batch, bool is_one_microbatch = false) const;

  /// What the batch's loss is the mean of, for `Accelerator::accumulate`.
  double weight(const TensorMap& batch) const;

  /// The name of each stage's first layer.
  std::vector<std::string> stages() const;

 private:
  std::shared_ptr<detail::PreparedPipeline> prepared_;
};

}  // namespace muster

#pragma once

#include <map>
#include <memory>
#include <unordered_set>

#include "runtime/optim/records.h"

namespace muster::detail {

/// The optimizers and schedulers of one accelerator: those that were prepared, and those that the
/// program only calls.
class Registry {
 public:
  // The record lives for as long as its handles keep it.
  std::shared_ptr<OptimizerRecord> prepare(torch::optim::Optimizer& optimizer);
  std::shared_ptr<SchedulerRecord> prepare(const SchedulerRecord& scheduler);

  // For a call on the object itself, which may not be prepared.
  std::shared_ptr<OptimizerRecord> for_call(torch::optim::Optimizer& optimizer);
  std::shared_ptr<SchedulerRecord> for_call(const SchedulerRecord& scheduler,
                                            const torch::optim::Optimizer& optimizer);

  // The prepared ones, in the order in which they were prepared.
  std::vector<std::shared_ptr<OptimizerRecord>> optimizers() const;
  std::vector<std::shared_ptr<SchedulerRecord>> schedulers() const;
  std::vector<std::shared_ptr<OptimizerRecord>> all_optimizers() const;

  /// Those of the prepared optimizer that has taken most.
  std::uint64_t steps() const;
  /// Whether all steps of the program are known to come through Muster.
  bool sees_all_steps() const;
  /// The tensors of the program's own optimizers that no step has come through Muster for.
  std::vector<at::Tensor> not_seen_stepping() const;
  void note_step(const OptimizerRecord& record);
  /// Throws if a checkpoint would lack the state of one that is not prepared.
  /// `with_passes` are the parameters that have ever had a gradient.
  void require_all_prepared(const std::vector<at::Tensor>& with_passes) const;

 private:
  struct CalledScheduler {
    std::shared_ptr<SchedulerRecord> record;
    const torch::optim::Optimizer* optimizer = nullptr;
  };

  std::shared_ptr<OptimizerRecord> find(const torch::optim::Optimizer* optimizer) const;
  std::shared_ptr<SchedulerRecord> find(const SchedulerRecord& scheduler) const;

  std::vector<std::weak_ptr<OptimizerRecord>> optimizers_;
  std::vector<std::weak_ptr<SchedulerRecord>> schedulers_;
  // Their objects may be gone.
  std::vector<std::shared_ptr<OptimizerRecord>> called_optimizers_;
  std::map<const void*, CalledScheduler> called_schedulers_;
  /// The trained tensors that an unprepared optimizer with state was the last to step.
  std::unordered_set<const void*> with_unsaved_state_;
};

}  // namespace muster::detail

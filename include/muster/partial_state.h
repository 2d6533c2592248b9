#pragma once

#include <muster/data_loader.h>
#include <muster/options.h>

namespace muster {
namespace detail {
struct Job;
}  // namespace detail

/// One rank's view of the job, as `muster launch` set it up; with no launcher, a job of one rank.
/// It is the part of `Accelerator` that needs no model.
///
/// Functions marked "collective" must be called by all ranks, in the same order and from one
/// thread.
class PartialState {
 public:
  /// Collective the first time in a process: the ranks meet here.
  PartialState();

  int process_index() const;
  int local_process_index() const;
  int num_processes() const;
  bool is_main_process() const { return process_index() == 0; }
  bool is_local_main_process() const { return local_process_index() == 0; }
  /// Where prepared models compute.
  c10::Device device() const;

  /// Collective. Shares a dataset among the ranks.
  template <IndexedDataset Dataset>
  [[nodiscard]] DataLoader<Dataset> prepare(Dataset dataset, const LoaderOptions& options = {}) {
    const detail::BatchPlan plan = plan_batches(dataset.size(), options);
    return {std::move(dataset), plan, device()};
  }

  /// Collective. Every rank's tensor, joined along the first dimension in rank order.
  at::Tensor gather(const at::Tensor& tensor);
  /// Collective. A new tensor that combines every rank's, element by element.
  at::Tensor reduce(const at::Tensor& tensor, Reduction reduction = Reduction::kSum);
  /// Collective. Returns once all ranks have called it.
  void wait_for_everyone();

 private:
  detail::BatchPlan plan_batches(std::optional<std::size_t> examples, const LoaderOptions& options);

  detail::Job* job_;
};

}  // namespace muster

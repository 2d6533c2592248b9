#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <muster/partial_state.h>

#include "core/comm/agreement.h"
#include "runtime/job.h"
#include "settings/fail.h"

namespace muster {
namespace {

void require_defined(const at::Tensor& tensor, const char* function) {
  if (!tensor.defined()) fail("{}() was given an undefined tensor", function);
}

}  // namespace

PartialState::PartialState() : job_(&detail::Job::of_this_process()) {}

int PartialState::process_index() const { return job_->membership.rank; }
int PartialState::local_process_index() const { return job_->membership.local_rank; }
int PartialState::num_processes() const { return job_->membership.size; }

c10::Device PartialState::device() const { return job_->communicator->device(); }

detail::BatchPlan PartialState::plan_batches(std::optional<std::size_t> examples,
                                            const LoaderOptions& options) {
  constexpr std::size_t kLargestBatch = std::size_t{1} << 40;
  if (!examples) fail("the dataset's size() gives no number, so it cannot be shared among ranks");
  if (options.batch_size == 0 || options.batch_size > kLargestBatch) {
    fail("batch_size is {}; it must be from 1 to {}", options.batch_size, kLargestBatch);
  }
  core::Communicator& communicator = *job_->communicator;
  core::require_same(
      communicator, "the dataset and its options",
      {fmt::format("{} examples", *examples), fmt::format("batch_size {}", options.batch_size),
       fmt::format("shuffle {}", options.shuffle), fmt::format("drop_last {}", options.drop_last)});
  detail::BatchPlan plan{.examples = *examples,
                         .batch_size = options.batch_size,
                         .rank = static_cast<std::size_t>(process_index()),
                         .ranks = static_cast<std::size_t>(num_processes()),
                         .drop_last = options.drop_last};
  if (options.shuffle) {
    const std::uint64_t seed =
        options.seed.value_or(at::detail::getDefaultCPUGenerator().current_seed());
    plan.shuffle_seed = std::stoull(
        core::broadcast_text(communicator, "sharing the shuffle's seed", std::to_string(seed)));
  }
  return plan;
}

at::Tensor PartialState::gather(const at::Tensor& tensor) {
  require_defined(tensor, "gather");
  std::vector<std::int64_t> sizes = tensor.sizes().vec();
  sizes.insert(sizes.begin(), num_processes());
  const at::Tensor all = at::empty(sizes, tensor.options());
  all[process_index()].copy_(tensor.detach());
  job_->communicator->run(core::all_gather("gather()", all));
  return tensor.dim() == 0 ? all : all.flatten(0, 1);
}

at::Tensor PartialState::reduce(const at::Tensor& tensor, Reduction reduction) {
  require_defined(tensor, "reduce");
  at::Tensor result = tensor.detach().to_dense().clone(at::MemoryFormat::Contiguous);
  job_->communicator->run(core::all_reduce("reduce()", result, reduction));
  return result;
}

void PartialState::wait_for_everyone() {
  job_->communicator->run(core::barrier("wait_for_everyone()"));
}

}  // namespace muster

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <muster/accelerator.h>

#include "core/comm/agreement.h"
#include "core/model/saver.h"
#include "runtime/clipping.h"
#include "runtime/prepared_models.h"
#include "settings/fail.h"

namespace muster {
namespace {

void require_defined(const at::Tensor& tensor, const char* function) {
  if (!tensor.defined()) fail("{}() was given an undefined tensor", function);
}

}  // namespace

Accelerator::Accelerator()
    : models_(std::make_shared<detail::PreparedModels>(detail::Job::of_this_process())) {}
Accelerator::Accelerator(Accelerator&&) noexcept = default;
Accelerator& Accelerator::operator=(Accelerator&&) noexcept = default;
Accelerator::~Accelerator() = default;

int Accelerator::process_index() const { return models_->job().membership.rank; }
int Accelerator::local_process_index() const { return models_->job().membership.local_rank; }
int Accelerator::num_processes() const { return models_->job().membership.size; }

DistributedType Accelerator::distributed_type() const {
  if (models_->job().settings.use_fsdp) return DistributedType::kFsdp;
  return num_processes() > 1 ? DistributedType::kDdp : DistributedType::kSingle;
}

c10::Device Accelerator::device() const { return models_->communicator().device(); }

void Accelerator::prepare(ModuleRef model, const PrepareOptions& options) {
  models_->add(model.get(), options);
}

Optimizer Accelerator::prepare(torch::optim::Optimizer& optimizer) { return {optimizer, models_}; }

Optimizer Accelerator::prepare(ModuleRef model, torch::optim::Optimizer& optimizer,
                               const PrepareOptions& options) {
  prepare(model, options);
  return prepare(optimizer);
}

detail::BatchPlan Accelerator::plan_batches(std::optional<std::size_t> examples,
                                            const LoaderOptions& options) {
  constexpr std::size_t kLargestBatch = std::size_t{1} << 40;
  if (!examples) fail("the dataset's size() gives no number, so it cannot be shared among ranks");
  if (options.batch_size == 0 || options.batch_size > kLargestBatch) {
    fail("batch_size is {}; it must be from 1 to {}", options.batch_size, kLargestBatch);
  }
  core::Communicator& communicator = models_->communicator();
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

void Accelerator::backward(const at::Tensor& loss, bool retain_graph) {
  require_defined(loss, "backward");
  models_->backward(loss, retain_graph);
}

double Accelerator::clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                                    double norm_type) {
  return detail::clip_gradient_norm(*models_, parameters, max_norm, norm_type);
}

at::Tensor Accelerator::gather(const at::Tensor& tensor) {
  require_defined(tensor, "gather");
  std::vector<std::int64_t> sizes = tensor.sizes().vec();
  sizes.insert(sizes.begin(), num_processes());
  const at::Tensor all = at::empty(sizes, tensor.options());
  all[process_index()].copy_(tensor.detach());
  models_->communicator().run(core::all_gather("gather()", all));
  return tensor.dim() == 0 ? all : all.flatten(0, 1);
}

at::Tensor Accelerator::reduce(const at::Tensor& tensor, Reduction reduction) {
  require_defined(tensor, "reduce");
  at::Tensor result = tensor.detach().to_dense().clone(at::MemoryFormat::Contiguous);
  models_->communicator().run(core::all_reduce("reduce()", result, reduction));
  return result;
}

void Accelerator::wait_for_everyone() {
  models_->communicator().run(core::barrier("wait_for_everyone()"));
}

void Accelerator::save_model(ModuleRef model, const std::filesystem::path& folder,
                             const SaveOptions& options) {
  const core::Inventory inventory(model.get());
  core::save_model(
      models_->communicator_for(inventory), inventory,
      [&](const at::Tensor& tensor) { return models_->shard_of(tensor); }, folder, options);
}

FullWeights Accelerator::full_weights(ModuleRef module) {
  FullWeights weights;
  weights.holds_ = models_->hold(module.get().parameters());
  return weights;
}

void Accelerator::free_memory() { models_->clear(); }

}  // namespace muster

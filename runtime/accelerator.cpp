#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <muster/accelerator.h>

#include "core/comm/agreement.h"
#include "core/model/saver.h"
#include "runtime/clipping.h"
#include "runtime/prepared_models.h"
#include "settings/fail.h"

namespace muster {
Accelerator::Accelerator()
    : models_(std::make_shared<detail::PreparedModels>(detail::Job::of_this_process())) {}
Accelerator::Accelerator(Accelerator&&) noexcept = default;
Accelerator& Accelerator::operator=(Accelerator&&) noexcept = default;
Accelerator::~Accelerator() = default;

DistributedType Accelerator::distributed_type() const {
  if (models_->job().settings.use_fsdp) return DistributedType::kFsdp;
  return num_processes() > 1 ? DistributedType::kDdp : DistributedType::kSingle;
}

void Accelerator::prepare(ModuleRef model, const PrepareOptions& options) {
  models_->add(model.get(), options);
}

Optimizer Accelerator::prepare(torch::optim::Optimizer& optimizer) { return {optimizer, models_}; }

Optimizer Accelerator::prepare(ModuleRef model, torch::optim::Optimizer& optimizer,
                               const PrepareOptions& options) {
  prepare(model, options);
  return prepare(optimizer);
}

void Accelerator::backward(const at::Tensor& loss, bool retain_graph) {
  if (!loss.defined()) fail("backward() was given an undefined tensor");
  models_->backward(loss, retain_graph);
}

double Accelerator::clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                                    double norm_type) {
  return detail::clip_gradient_norm(*models_, parameters, max_norm, norm_type);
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

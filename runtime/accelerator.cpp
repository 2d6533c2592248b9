#include <muster/accelerator.h>
#include <muster/big_model.h>

#include "base/fail.h"
#include "core/model/saver.h"
#include "core/torch/autocast.h"
#include "runtime/checkpoint/manager.h"
#include "runtime/pipeline/prepared_pipeline.h"
#include "runtime/profile/profile.h"
#include "runtime/step/clipping.h"
#include "runtime/step/training.h"
#include "runtime/step/training_settings.h"

namespace muster {
namespace {

/// Collective. Returns the ranks that hold the model.
core::ProcessGroup& begin_save(detail::PreparedModels& models, const core::NamedTensors& model,
                               const std::filesystem::path& folder) {
  models.before_save(/*with_optimizers=*/false);
  core::ProcessGroup& process_group = models.process_group_for(model);
  core::SharedFailure failure(process_group, "saving a model");
  if (process_group.rank() == 0) {
    failure.attempt([&] { state::require_no_checkpoint(folder, "a model"); });
  }
  failure.raise_if_any();
  return process_group;
}

}  // namespace

Accelerator::Accelerator(const World& world, const AcceleratorOptions& options)
    : PartialState(world),
      training_(std::make_shared<detail::Training>(job(), options)),
      checkpoints_(std::make_unique<detail::CheckpointManager>(training_)) {}
Accelerator::Accelerator(Accelerator&&) noexcept = default;
Accelerator& Accelerator::operator=(Accelerator&&) noexcept = default;
Accelerator::~Accelerator() = default;

DistributedType Accelerator::distributed_type() const {
  if (training_->settings().use_fsdp) return DistributedType::kFsdp;
  return num_processes() > 1 ? DistributedType::kDdp : DistributedType::kSingle;
}

// The public type and that of the settings are cast into each other.
static_assert(static_cast<Precision>(MixedPrecision::kNo) == Precision::kNo &&
              static_cast<Precision>(MixedPrecision::kFp16) == Precision::kFp16 &&
              static_cast<Precision>(MixedPrecision::kBf16) == Precision::kBf16);

MixedPrecision Accelerator::mixed_precision() const {
  return static_cast<MixedPrecision>(training_->settings().mixed_precision);
}

void Accelerator::prepare(ModuleRef model, const PrepareOptions& options) {
  training_->add_model(model, options);
}

Pipeline Accelerator::prepare_pipeline(ModuleRef model, Layers layers,
                                       const PrepareOptions& options,
                                       const PipelineOptions& pipeline) {
  return Pipeline(std::make_shared<detail::PreparedPipeline>(training_, model, std::move(layers),
                                                             options, pipeline));
}

void Accelerator::prepare(std::vector<at::Tensor>& tensors) { training_->add_list(tensors); }

Optimizer Accelerator::prepare(std::vector<at::Tensor>& tensors,
                               torch::optim::Optimizer& optimizer) {
  prepare(tensors);
  return prepare(optimizer);
}

Optimizer Accelerator::prepare(torch::optim::Optimizer& optimizer) {
  return {optimizer, training_};
}

Optimizer Accelerator::prepare(ModuleRef model, torch::optim::Optimizer& optimizer,
                               const PrepareOptions& options) {
  prepare(model, options);
  return prepare(optimizer);
}

Scheduler Accelerator::prepare(torch::optim::LRScheduler& scheduler, const Optimizer& optimizer) {
  return {training_->registry().prepare({.scheduler = &scheduler,
                                         .steps_seen = optimizer.steps(),
                                         .passes_seen = training_->state().passes()}),
          optimizer};
}

PlateauScheduler Accelerator::prepare(torch::optim::ReduceLROnPlateauScheduler& scheduler) {
  return PlateauScheduler(
      training_->registry().prepare({.plateau = &scheduler, .ranks = job().world}));
}

void Accelerator::backward(const at::Tensor& loss, bool retain_graph) {
  if (!loss.defined()) fail("backward() was given an undefined tensor");
  training_->backward(loss, retain_graph);
}

GradientNorm Accelerator::clip_grad_norm_(const std::vector<at::Tensor>& parameters,
                                          double max_norm, double norm_type) {
  return GradientNorm(detail::clip_gradient_norm(*training_, parameters, max_norm, norm_type));
}

void Accelerator::clip_grad_value_(const std::vector<at::Tensor>& parameters, double clip_value) {
  detail::clip_gradient_values(*training_, parameters, clip_value);
}

Scope Accelerator::accumulate(std::optional<double> weight) {
  return Scope(detail::Held{training_->accumulate(weight)});
}
void Accelerator::end_accumulation() { training_->end_accumulation(); }
bool Accelerator::sync_gradients() const { return !training_->state().window_is_open(); }
int Accelerator::gradient_accumulation_steps() const { return training_->tell_window_steps(); }
void Accelerator::set_gradient_accumulation_steps(int steps) { training_->set_window_steps(steps); }
Scope Accelerator::no_sync() { return Scope(detail::Held{training_->no_sync()}); }

void Accelerator::local_sgd(int steps, const std::function<void()>& body) {
  training_->local_sgd(steps, body);
}

Scope Accelerator::autocast(bool enabled) {
  const auto dtype = detail::compute_type(training_->settings());
  if (enabled && !dtype) return {};
  return Scope(detail::Held{
      std::make_shared<core::AutocastScope>(device().type(), enabled ? dtype : std::nullopt)});
}

double Accelerator::loss_scale() const {
  const detail::LossScaler* scaler = training_->scaler();
  return scaler != nullptr ? scaler->scale() : 1;
}

Scope Accelerator::full_weights(ModuleRef module) { return hold_weights(module); }

void Accelerator::run_uneven(const std::function<void()>& body) {
  training_->models().run_uneven(body);
}

void Accelerator::start_profile() { profile_ = std::make_unique<detail::Profile>(*training_); }

std::string Accelerator::stop_profile(const std::filesystem::path& trace_file) {
  if (!profile_) fail("stop_profile() was called without start_profile()");
  return std::exchange(profile_, nullptr)->finish(trace_file);
}

void Accelerator::save_model(ModuleRef model, const std::filesystem::path& folder,
                             const SaveModelOptions& options) {
  detail::PreparedModels& models = training_->models();
  const core::NamedTensors named_tensors(model);
  core::save_model(begin_save(models, named_tensors, folder), named_tensors,
                   std::bind_front(&detail::PreparedModels::shard_of, &models), folder, options);
}

void Accelerator::save_lora(ModuleRef model, const std::filesystem::path& folder) {
  detail::PreparedModels& models = training_->models();
  const core::NamedTensors named_tensors(model);
  core::save_adapters(begin_save(models, named_tensors, folder), named_tensors,
                      std::bind_front(&detail::PreparedModels::shard_of, &models), folder);
}

void Accelerator::free_memory() {
  checkpoints_->clear();
  training_->clear();
}

}  // namespace muster

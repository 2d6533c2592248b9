#include "runtime/models/prepared_models.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "core/comm/copies.h"
#include "core/layout/operand_check.h"
#include "core/layout/sliced_tensor.h"
#include "core/tensor/interceptor.h"
#include "core/tensor/storage.h"
#include "core/text.h"
#include "core/torch/cpu_allocator.h"
#include "parallel/pipeline/other_stages.h"
#include "runtime/step/gradient_kernels.h"

namespace muster::detail {
namespace {

/// Collective. `torch::autograd::grad` can give a sliced gradient for a parameter that is whole.
void unslice_assigned_gradients(const core::NamedTensors& model) {
  for (const at::Tensor& parameter : model.parameters) {
    if (core::SlicedStorage::of(parameter)) continue;
    parameter.mutable_grad() =
        core::unsliced(parameter.grad(), "all-gathering an assigned gradient");
  }
}

fsdp::Requests& requests_of(Job& job) {
  if (job.requests) return *job.requests;
  // The mesh may not be fixed yet.
  job.requests =
      std::make_shared<fsdp::Requests>([&job]() -> core::ProcessGroup& { return job.stage(); });
  job.transport->call_before_collectives([&job](const core::Members& members) {
    if (!job.requests->may_skip_units()) return;
    // The ranks that read the same rows skip the same units, so one stands for all.
    std::set<int> readers;
    for (const int rank : members.ranks) readers.insert(job.reader_of(rank));
    if (readers.size() > 1 && std::ssize(readers) == job.reader_count()) {
      job.requests->let_others_catch_up();
    }
  });
  return *job.requests;
}

}  // namespace

PreparedModels::PreparedModels(Job& job, Settings settings)
    : job_(job), settings_(std::move(settings)), requests_(requests_of(job)) {}
PreparedModels::~PreparedModels() = default;

void PreparedModels::clear() {
  requests_.let_others_catch_up();
  known_.clear();
  models_.clear();
  batch_norms_.clear();
  has_first_ = false;
  gradient_factor_.clear();
  catalogue_.clear();
  parameters_.clear();
  holder_groups_.clear();
  orphans_.clear();
  core::trim_cpu_allocator();
}

void PreparedModels::backward(const std::function<void()>& run, bool has_collectives) {
  if (models_.empty() && process_group().size() > 1) {
    fail(
        "this Accelerator has no prepared model, so backward() would share no gradients and the "
        "ranks would train apart; call prepare() on the model first");
  }
  pass_has_collectives_ = has_collectives;
  std::vector<std::shared_ptr<void>> passes;
  passes.reserve(models_.size());
  for (const auto& model : models_) passes.push_back(model->hooks().start());
  run();
  for (const auto& model : models_) model->hooks().finish();
}

void PreparedModels::set_sync(core::Sync sync) {
  for (const auto& model : models_) model->set_sync(sync);
  batch_norms_.set_apart(sync.replicas_stay_apart);
}

void PreparedModels::share_unsynced() {
  if (settings_.tp_size > 1 || settings_.cp_size > 1) {
    for (const Listing& model : catalogue_) unslice_assigned_gradients(model.named_tensors);
  }
  const auto share_kept_back = [&] {
    for (const auto& model : models_) {
      if (!model->strategy().is_unsynced()) continue;
      const std::shared_ptr<void> empty_pass = model->hooks().start();
      model->hooks().finish();
    }
  };
  share_kept_back();
  // The first model in which all ranks meet speaks for the optimizers.
  bool has_spoken = false;
  for (const auto& model : models_) {
    const bool speaks =
        model->process_group().size() == process_group().size() && !std::exchange(has_spoken, true);
    model->share_assigned(describe_options(speaks ? optimizers_() : Optimizers()));
  }
  // FSDP takes what was assigned for kept back.
  share_kept_back();
  settle_gradients();
}

void PreparedModels::accept_gradients() {
  for (const auto& model : models_) model->accept_gradients();
}

void PreparedModels::before_save(bool with_optimizers) {
  for (const auto& model : models_) model->strategy().refuse_early_values();
  settle_held();
  const Optimizers optimizers = with_optimizers ? optimizers_() : Optimizers();
  for (const auto& model : models_) model->before_save(optimizers);
  share_buffers_of_stages();
}

void PreparedModels::share_buffers_of_stages() const {
  for (const Listing& model : catalogue_) {
    std::map<int, std::vector<at::Tensor>> by_stage;
    for (const core::ModelTensor& entry : model.named_tensors.tensors) {
      if (entry.is_parameter || model.placement.empty()) continue;
      by_stage[model.placement[entry.index].front()].push_back(entry.tensor);
    }
    for (const auto& [stage, buffers] : by_stage) {
      std::vector<int> order(settings_.pp_size);
      std::iota(order.begin(), order.end(), 0);
      std::swap(order.front(), order[stage]);
      core::copy_from_rank_0(job_.along(core::kPipelineAxis).subgroup(order),
                             "sharing a stage's buffers", buffers);
    }
  }
}

std::optional<int> PreparedModels::stage_of(const at::Tensor& trained) const {
  const core::Shard* shard = param_of(trained).shard();
  if (shard == nullptr || shard->layout.stages.empty()) return std::nullopt;
  return shard->layout.stages.front();
}

void PreparedModels::settle_writes_on_request() {
  if (!requests_.may_skip_units()) return;
  for (const auto& model : models_) model->settle_writes();
}

void PreparedModels::run_uneven(const std::function<void()>& body) {
  const bool is_nested = requests_.is_open();
  const std::shared_ptr<void> own_statistics = batch_norms_.pause();
  core::start_spot_checks();
  requests_.open_for(body);
  if (is_nested) return;
  for (const auto& model : models_) model->settle_writes();
}

void PreparedModels::clear_unsynced(const at::Tensor& trained) {
  const Param& param = param_of(trained);
  if (param.owner != nullptr) param.owner->strategy().clear_unsynced(param.index);
}

void PreparedModels::scale_gradients(double factor) {
  const c10::NoGradGuard no_grad;
  settle_gradients();
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& tensor : trained_tensors()) {
    if (tensor.grad().defined()) gradients.push_back(tensor.grad());
  }
  multiply(gradients, factor);
  for (const auto& model : models_) model->strategy().scale_unsynced(factor);
}

std::uint64_t PreparedModels::gradients_seen(const at::Tensor& trained) const {
  const auto found = known_.find(trained.unsafeGetTensorImpl());
  return found == known_.end() ? 0 : gradient_factor_.seen(found->second.tensor);
}

std::vector<at::Tensor> PreparedModels::with_gradients() const {
  std::vector<at::Tensor> found;
  for (const at::Tensor& parameter : parameters_) {
    if (parameter.grad().defined()) found.push_back(trained_tensor(parameter));
  }
  return found;
}

std::vector<at::Tensor> PreparedModels::shown_gradients() const {
  const core::NoInterception own_operators;
  std::vector<at::Tensor> found;
  for (const at::Tensor& trained : with_gradients()) {
    found.push_back(parameter_of(trained).grad());
    if (is_shard(trained) && trained.grad().defined()) found.push_back(trained.grad());
  }
  return found;
}

void PreparedModels::average_replicas() {
  {
    const core::NoInterception own_operators;
    for (const auto& model : models_) model->average_replicas();
  }
  std::vector<at::Tensor> changed;
  for (const at::Tensor& parameter : parameters_) {
    if (parameter.requires_grad()) changed.push_back(trained_tensor(parameter));
  }
  note_new_weights(changed);
}

const Param* PreparedModels::find(const at::Tensor& tensor) const {
  const auto found = known_.find(tensor.unsafeGetTensorImpl());
  return found != known_.end() && found->second.tensor.is_same(tensor) ? &found->second : nullptr;
}

const core::Shard* PreparedModels::shard_of(const at::Tensor& tensor) const {
  const Param* param = find(tensor);
  return param != nullptr ? param->shard() : nullptr;
}

core::ProcessGroup& PreparedModels::process_group_for(
    const core::NamedTensors& named_tensors) const {
  for (const at::Tensor& parameter : named_tensors.parameters) {
    if (const Param* param = find(parameter); param != nullptr && param->shard() != nullptr) {
      return process_group().labelled(param->owner->process_group().label());
    }
  }
  return process_group();
}

at::Tensor PreparedModels::trained_tensor(const at::Tensor& parameter) const {
  if (is_orphan(parameter)) {
    return trained_tensor(orphans_.at(parameter.unsafeGetTensorImpl()).replacement);
  }
  if (!known_.contains(parameter.unsafeGetTensorImpl())) {
    fail(
        "a parameter of shape {} belongs to no prepared model, so its gradient would not be shared "
        "among the ranks; register it in a module, and prepare that first",
        core::shape_text(parameter.sizes()));
  }
  const Param* param = find(parameter);
  return param != nullptr ? param->trained() : parameter;
}

std::vector<at::Tensor> PreparedModels::trained_tensors() const {
  std::vector<at::Tensor> tensors = parameters_;
  for (at::Tensor& tensor : tensors) tensor = trained_tensor(tensor);
  return tensors;
}

c10::Device PreparedModels::optimizer_device() const {
  return settings_.fsdp_offload_params ? c10::Device(c10::kCPU) : process_group().device();
}

void PreparedModels::settle_gradients() {
  for (const auto& model : models_) model->strategy().settle_gradients();
}

void PreparedModels::settle_held() const {
  const core::NoInterception own_operators;
  const c10::NoGradGuard no_grad;
  for (const auto& model : models_) model->strategy().settle_held();
}

void PreparedModels::note_step(const std::vector<at::Tensor>& trained) {
  note_new_weights(trained);
  accept_gradients();
}

void PreparedModels::note_new_weights(const std::vector<at::Tensor>& trained) {
  const core::NoInterception own_operators;
  std::unordered_set<const void*> storages;
  for (const at::Tensor& tensor : trained) {
    const Param& param = param_of(tensor);
    core::mark_changed(tensor);
    core::mark_changed(param.tensor);
    storages.insert(tensor.storage().unsafeGetStorageImpl());
    if (param.owner != nullptr) param.owner->strategy().note_new_values(param.index);
  }
  for (const auto& model : models_) {
    model->accept_step(storages);
    model->strategy().settle_weights();
  }
}

std::shared_ptr<void> PreparedModels::hold(const at::Tensor& parameter) {
  const Param* param = find(parameter);
  if (param == nullptr || param->owner == nullptr) return nullptr;
  std::shared_ptr<void> own = param->owner->strategy().hold(param->index);
  if (!stage_of(parameter)) return own;
  return std::make_shared<std::array<std::shared_ptr<void>, 2>>(std::array{
      own,
      pp::hold_on_all_stages(job_.along(core::kPipelineAxis), parameter, param->shard()->layout)});
}

}  // namespace muster::detail

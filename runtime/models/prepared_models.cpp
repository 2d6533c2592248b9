#include "runtime/models/prepared_models.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>

#include <set>
#include "base/fail.h"
#include "core/comm/copies.h"
#include "core/layout/operand_check.h"
#include "core/layout/sliced_tensor.h"
#include "core/tensor/interceptor.h"
#include "core/tensor/storage.h"
#include "core/tensor/tie_weights.h"
#include "core/text.h"
#include "core/torch/cpu_allocator.h"
#include "parallel/context/context_parallel.h"
#include "parallel/pipeline/other_stages.h"
#include "runtime/precision/master_weights.h"
#include "runtime/step/gradient_kernels.h"
#include "runtime/step/training_settings.h"

// Note [One model goes first]
// When a bucket is complete depends on what a rank has used, so two models that both sent theirs
// during the backward pass would do so in no common order. Only the first model that is trainable
// when it is prepared does, whatever is frozen or thawed later, and it is the first to finish its
// pass. It does not either if that pass has other collectives: a synchronised batch norm's, or
// the program's own.
namespace muster::detail {
namespace {

/// It rescales the rows that it looks up, in place, and each rank looks up other ones.
void refuse_max_norm(const torch::nn::Module& module, const std::string& path) {
  const auto* single = module.as<torch::nn::Embedding>();
  const auto* bag = module.as<torch::nn::EmbeddingBag>();
  if ((single != nullptr && single->options.max_norm()) ||
      (bag != nullptr && bag->options.max_norm())) {
    fail(
        "the embedding at {} has max_norm, which would change its weight differently on each rank; "
        "call renorm_() on the whole weight after each step instead",
        path);
  }
  for (const auto& child : module.named_children()) {
    refuse_max_norm(*child.value(), path + "." + child.key());
  }
}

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

bool PreparedModels::is_prepared(const core::NamedTensors& named_tensors,
                                 const PrepareOptions& options) const {
  const auto is_known = [&](const core::ModelTensor& entry) {
    return known_.contains(entry.tensor.unsafeGetTensorImpl());
  };
  const auto known = std::ranges::find_if(named_tensors.tensors, is_known);
  if (known == named_tensors.tensors.end()) return false;
  for (const Listing& listing : catalogue_) {
    const auto is_it = [&](const at::Tensor& tensor) { return tensor.is_same(known->tensor); };
    if (!listing.is_loose || std::ranges::none_of(listing.named_tensors.parameters, is_it)) {
      continue;
    }
    fail(
        "'{}' came with an optimizer before its model was prepared, and is trained as a loose "
        "tensor; prepare a model before its optimizer",
        known->name());
  }
  const auto is_new = [&](const core::ModelTensor& entry) {
    return entry.is_parameter && !is_known(entry);
  };
  if (std::ranges::any_of(named_tensors.tensors, is_new)) {
    fail(
        "'{}' belongs to a model that is prepared already; register models that share parameters "
        "in one parent module, and prepare that",
        known->name());
  }
  if (!options.weights.empty()) {
    fail(
        "the model is prepared already, so {} was not loaded; give the weights to the first "
        "prepare()",
        options.weights.string());
  }
  return true;
}

void PreparedModels::add(const torch::nn::Module& module, const PrepareOptions& options,
                         const StagePlacement& placement) {
  add(module, options, placement, /*is_loose=*/false);
}

void PreparedModels::adopt_ties(const torch::nn::Module& module) {
  for (const core::AssignedTie& tie : core::adopt_assigned_ties(module)) {
    orphans_.emplace(tie.orphan.unsafeGetTensorImpl(),
                     Orphan{WeakTensor(tie.orphan.getIntrusivePtr()), tie.replacement});
  }
}

void PreparedModels::add_loose(const std::vector<at::Tensor>& tensors) {
  torch::nn::Module holder;
  if (tensors.empty()) {
    catalogue_.push_back({core::NamedTensors(holder), {}, false, /*is_loose=*/true});
    return;
  }
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& tensor : tensors) {
    holder.register_parameter(fmt::format("loose_tensor_{}", gradients.size()), tensor,
                              tensor.requires_grad());
    gradients.push_back(tensor.grad());
  }
  add(holder,
      {.broadcast_buffers = false,
       .sync_batch_norm = false,
       .plan = {.dp_shard_size = 1, .tensor_styles = std::vector<ModuleStyle>()}},
      {}, /*is_loose=*/true);
  // An optimizer may bring them only at its first step.
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (gradients[i].defined()) tensors[i].mutable_grad() = gradients[i].to(tensors[i].device());
  }
}

void PreparedModels::replace_loose(std::size_t place, const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& old : catalogue_.at(place).named_tensors.parameters) {
    const DistributedModel* owner = param_of(old).owner;
    std::erase_if(models_, [&](const auto& model) { return model.get() == owner; });
    gradient_factor_.remove(old);
    known_.erase(old.unsafeGetTensorImpl());
  }
  std::erase_if(parameters_, [&](const at::Tensor& parameter) { return !knows(parameter); });
  catalogue_[place].named_tensors = core::NamedTensors(torch::nn::Module());
  catalogue_[place].parameters.clear();
  add_loose(tensors);
  catalogue_[place] = std::move(catalogue_.back());
  catalogue_.pop_back();
}

void PreparedModels::add(const torch::nn::Module& module, const PrepareOptions& options,
                         const StagePlacement& placement, bool is_loose) {
  if (is_prepared(core::NamedTensors(module), options)) return;
  adopt_ties(module);
  // A tie may lead into another model.
  if (is_prepared(core::NamedTensors(module), options)) return;
  const bool shards = fsdp_options(settings_, job_, options.plan).has_value();
  if ((settings_.use_fsdp || shards || settings_.model_parallel_size() > 1) &&
      c10::InferenceMode::is_enabled()) {
    fail(
        "under FSDP or model parallelism, call prepare() outside InferenceMode; the model can "
        "then be used inside it");
  }
  if (process_group().size() > 1) refuse_max_norm(module, "model");
  core::require_same(process_group(), "the settings", describe_training(settings_, job_));
  if (compute_type(settings_) && make_master_weights(module) && process_group().rank() == 0) {
    core::warn(
        "under mixed precision, the model's trainable half-precision weights become float32");
  }
  if (shards) core::intercept_this_thread();
  const core::NoInterception own_operators;
  const c10::NoGradGuard no_grad;

  const core::NamedTensors named_tensors(module);
  // See Note [One model goes first].
  const bool goes_first = !has_first_ && !is_loose &&
                          std::ranges::any_of(named_tensors.parameters, &at::Tensor::requires_grad);
  std::vector<std::string> description = named_tensors.describe();
  description.push_back(fmt::format("sync_batch_norm = {}", options.sync_batch_norm));
  std::ranges::move(describe_parallel_plan(options.plan), std::back_inserter(description));
  description.push_back(fmt::format("the stages {}", placement));
  core::require_same(process_group(), "the model", description);
  if (settings_.pp_size > 1 && placement.empty() && !is_loose && process_group().rank() == 0) {
    core::warn(
        "the model is not prepared as a pipeline, so each stage holds and computes all of it; see "
        "Accelerator::prepare_pipeline");
  }
  const std::vector<std::string> base = frozen_base(named_tensors, options);
  // Lists may be replaced without end, and each label makes groups of its own.
  std::string label = ", for loose tensors";
  if (!is_loose) label = ++job_.models > 1 ? fmt::format(", for model {}", job_.models) : "";
  auto added =
      distribute({.job = job_,
                  .settings = settings_,
                  .world = process_group().labelled(label),
                  .module = module,
                  .named_tensors = named_tensors,
                  .options = options,
                  .placement = placement,
                  .requests = requests_,
                  .reduces_last = [this, goes_first] {
                    return !goes_first || pass_has_collectives_ || batch_norms_.are_in_use();
                  }});
  if (options.sync_batch_norm && data_parallel().size() > 1) {
    batch_norms_.add(data_parallel().labelled(label), module, named_tensors);
  }
  for (const auto& model : added) {
    for (std::size_t i = 0; i < model->parameters().size(); ++i) {
      const at::Tensor& parameter = model->parameters()[i];
      known_.emplace(parameter.unsafeGetTensorImpl(), Param{parameter, model.get(), i});
    }
  }
  has_first_ |= goes_first;
  models_.insert(goes_first ? models_.begin() : models_.end(),
                 std::make_move_iterator(added.begin()), std::make_move_iterator(added.end()));
  // What loading freed is of other sizes than training will ask for.
  if (!is_loose) core::trim_cpu_allocator();
  catalogue_.push_back({named_tensors,
                        module.named_parameters().pairs(),
                        options.broadcast_buffers,
                        is_loose,
                        {},
                        placement});
  if (settings_.cp_size > 1 && !is_loose) {
    std::vector<at::Tensor> weights = named_tensors.parameters;
    for (const core::ModelTensor& entry : named_tensors.tensors) {
      if (entry.quantized.defined()) weights.push_back(entry.quantized);
    }
    catalogue_.back().sequence_slicing =
        cp::slice_sequences_at(weights, job_.along(core::kContextAxis));
  }
  for (const at::Tensor& parameter : named_tensors.parameters) {
    parameters_.push_back(parameter);
    gradient_factor_.add(parameter);
    Param& param =
        known_.try_emplace(parameter.unsafeGetTensorImpl(), Param{parameter}).first->second;
    const core::Shard* shard = param.shard();
    if (shard == nullptr) continue;
    param.holders = &shard->holders->labelled("");
    known_.emplace(shard->local.unsafeGetTensorImpl(), param);
    if (std::ranges::count(holder_groups_, param.holders) == 0) {
      holder_groups_.push_back(param.holders);
    }
  }
  // The program may list those among its parameters, and they never have a gradient.
  for (const core::ModelTensor& entry : named_tensors.tensors) {
    if (!entry.quantized.defined()) continue;
    known_.try_emplace(entry.quantized.unsafeGetTensorImpl(), Param{entry.quantized});
  }
  catalogue_.back().base = checksums_of(catalogue_.back(), base);
}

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

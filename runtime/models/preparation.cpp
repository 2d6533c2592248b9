// How a model comes to be one of the `PreparedModels`.

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>

#include "base/fail.h"
#include "core/tensor/interceptor.h"
#include "core/tensor/tie_weights.h"
#include "core/text.h"
#include "core/torch/cpu_allocator.h"
#include "parallel/context/context_parallel.h"
#include "runtime/models/prepared_models.h"
#include "runtime/precision/master_weights.h"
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

}  // namespace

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
  const std::vector<std::string> base = frozen_base(process_group(), named_tensors, options);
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

}  // namespace muster::detail

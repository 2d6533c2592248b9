#include "runtime/optim/groups.h"

#include <ATen/ops/full_like.h>
#include <muster/optimizer.h>

#include <unordered_map>

#include "base/fail.h"
#include "core/text.h"
#include "runtime/optim/optimizer_fields.h"
#include "runtime/optim/owners.h"

namespace muster::detail {
namespace {

namespace optim = torch::optim;

/// State may be older than its parameter's place, type or shard: Adagrad makes it when it is
/// constructed, and any optimizer may have stepped or been loaded before it was prepared.
void fit_state(optim::OptimizerParamState& state, const PreparedModels& models,
               const at::Tensor& stepped) {
  const at::Tensor& parameter = models.parameter_of(stepped);
  const core::Shard* shard = models.is_shard(stepped) ? models.shard_of(parameter) : nullptr;
  const std::optional<StateFields> fields = fields_of(state);
  if (!fields && shard != nullptr) {
    fail(
        "the optimizer has state of its own kind for whole parameters, which FSDP cannot shard; "
        "prepare it before its first step, and resume with Accelerator::load_state");
  }
  const c10::NoGradGuard no_grad;
  for (const auto& [name, tensor] : fields.value_or(StateFields()).tensors) {
    if (!tensor->defined()) continue;
    if (tensor->sizes() != parameter.sizes()) {
      fail(
          "the optimizer's {} has the shape {}, but its parameter has {}; load the state that was "
          "saved for this model, or resume with Accelerator::load_state",
          name, core::shape_text(tensor->sizes()), core::shape_text(parameter.sizes()));
    }
    if (shard != nullptr) *tensor = shard->part_of(*tensor);
    *tensor = tensor->to(stepped.device(), stepped.scalar_type());
  }
}

void follow_with_state(optim::Optimizer& optimizer, const PreparedModels& models,
                       const at::Tensor& listed, const at::Tensor& stepped) {
  auto entry = optimizer.state().find(listed.unsafeGetTensorImpl());
  if (entry == optimizer.state().end()) return;
  auto* adagrad = exactly<optim::AdagradParamState>(*entry->second);
  if (adagrad != nullptr && adagrad->step() == 0) {
    // After empty init, the whole sum has never had memory.
    const auto& defaults = static_cast<const optim::AdagradOptions&>(optimizer.defaults());
    adagrad->sum(at::full_like(stepped, defaults.initial_accumulator_value()));
  } else if (!stepped.is_same(listed) || is_stock(typeid(optimizer))) {
    fit_state(*entry->second, models, stepped);
  }
  auto state = std::move(entry->second);
  optimizer.state().erase(entry);
  optimizer.state()[stepped.unsafeGetTensorImpl()] = std::move(state);
}

void adopt_loose_tensors(Training& training, const OptimizerRecord& record) {
  std::vector<at::Tensor> loose;
  for (const optim::OptimizerParamGroup& group : record.optimizer.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      if (training.models().knows(tensor) || training.models().is_orphan(tensor)) continue;
      if (owner_of(tensor) || training.models().catalogue().empty()) {
        fail(
            "a parameter of shape {} belongs to no prepared model of this Accelerator; prepare a "
            "model before its optimizer, and with the same Accelerator",
            core::shape_text(tensor.sizes()));
      }
      loose.push_back(tensor);
    }
  }
  if (!loose.empty()) training.add_loose(loose);
}

/// Whether the optimizer is known to give the right update on flat shards. Any other is given the
/// parameters themselves, which are all-gathered for each of its operators that needs that.
bool steps_on_shards(const optim::Optimizer& optimizer, const Settings& settings) {
  if (is_stock(typeid(optimizer))) return true;
  // A checkpoint has their state as they wrote it, which only flat runs can be cut from.
  return settings.tp_size == 1 && (typeid(optimizer) == typeid(optim::LBFGS) ||
                                   dynamic_cast<const ElementWise*>(&optimizer) != nullptr);
}

}  // namespace

void adopt_parameters(Training& training, OptimizerRecord& record) {
  training.follow_lists();
  adopt_loose_tensors(training, record);
  const PreparedModels& models = training.models();
  optim::Optimizer& optimizer = record.optimizer;
  const bool takes_shards = steps_on_shards(optimizer, models.settings());
  std::unordered_map<const void*, const optim::OptimizerParamGroup*> group_of;
  std::vector<at::Tensor> all_trained;
  for (optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    std::vector<at::Tensor> adopted;
    for (const at::Tensor& listed : group.params()) {
      // As in plain LibTorch, where it gets no gradient. Its replacement is listed by itself.
      if (models.is_orphan(listed)) continue;
      const at::Tensor trained = models.trained_tensor(listed);
      const auto [entry, is_new] = group_of.emplace(trained.unsafeGetTensorImpl(), &group);
      if (entry->second != &group) {
        fail(
            "a parameter of shape {} is in two groups of the optimizer; if it is tied, list it in "
            "one",
            core::shape_text(listed.sizes()));
      }
      if (!is_new) continue;
      if (models.stage_of(trained) && !is_stock(typeid(optimizer))) {
        fail(
            "{} may combine parameters, but a rank of a pipeline has only those of its stages; use "
            "SGD, Adam, AdamW, RMSprop, Adagrad or muster::Muon, or leave out --pp-size",
            c10::demangle(typeid(optimizer).name()));
      }
      const at::Tensor stepped = takes_shards ? trained : models.parameter_of(trained);
      const std::size_t index = all_trained.size();
      const bool is_settled =
          index < record.trained.size() && record.trained[index].is_same(trained);
      if (!stepped.is_same(listed) || (!is_settled && !models.is_shard(listed))) {
        follow_with_state(optimizer, models, listed, stepped);
      }
      adopted.push_back(stepped);
      all_trained.push_back(trained);
    }
    note_met(group.params());
    group.params() = std::move(adopted);
  }
  record.trained = std::move(all_trained);
  record.is_custom = !is_stock(typeid(optimizer)) && typeid(optimizer) != typeid(optim::LBFGS);
}

bool holds_shards(const PreparedModels& models, const optim::Optimizer& optimizer) {
  return std::ranges::any_of(optimizer.param_groups(), [&](const auto& group) {
    return std::ranges::any_of(group.params(), [&](const at::Tensor& tensor) {
      return models.knows(tensor) && models.is_shard(tensor);
    });
  });
}

void shard_loaded_state(const PreparedModels& models, optim::Optimizer& optimizer) {
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& stepped : group.params()) {
      const auto entry = optimizer.state().find(stepped.unsafeGetTensorImpl());
      if (entry != optimizer.state().end() && models.knows(stepped)) {
        fit_state(*entry->second, models, stepped);
      }
    }
  }
}

}  // namespace muster::detail

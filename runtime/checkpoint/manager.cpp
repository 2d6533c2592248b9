#include "runtime/checkpoint/manager.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "base/fail.h"
#include "core/layout/sliced_tensor.h"
#include "core/tensor/operator_call.h"
#include "core/tensor/storage.h"
#include "core/text.h"
#include "runtime/checkpoint/adapters.h"
#include "runtime/checkpoint/buffers.h"
#include "runtime/checkpoint/optimizers.h"
#include "runtime/checkpoint/packed_weights.h"
#include "runtime/checkpoint/progress.h"
#include "runtime/checkpoint/search.h"

namespace muster::detail {
namespace {

using nlohmann::json;

/// The tensors that are made here outlive whatever mode the caller is in.
class OrdinaryTensors {
  c10::InferenceMode inference_{false};
  c10::NoGradGuard no_grad_;
};

/// So that one folder has one name in the list of damaged checkpoints.
std::filesystem::path tidied(const std::filesystem::path& path) {
  if (path.empty()) fail("the path of a checkpoint's folder is empty");
  return path.has_filename() ? path : path.parent_path();
}

std::string object_prefix(std::size_t index, int rank) {
  return fmt::format("objects/{}/{}/", rank, index);
}

}  // namespace

CheckpointManager::CheckpointManager(std::shared_ptr<Training> training)
    : training_(std::move(training)),
      loaders_(training_->models().process_group()),
      saver_(training_->models().process_group()) {
  training_->call_after_steps([this] { saver_.poll(); });
}

CheckpointManager::~CheckpointManager() { training_->call_after_steps(nullptr); }

void CheckpointManager::add_object(const std::string& name, Object object) {
  if (objects_.emplace(name, std::move(object)).second) return;
  fail("something named '{}' is registered for checkpointing already; choose another name", name);
}

void CheckpointManager::clear() {
  saver_.clear();
  objects_.clear();
}

std::filesystem::path CheckpointManager::save(const std::filesystem::path& folder,
                                              const SaveStateOptions& options) {
  if (const StepState& step = training_->state(); step.window_is_open()) {
    fail(
        "save_state() was called after {} of a window's {} batches, whose gradients a checkpoint "
        "would lack; call it when sync_gradients() is true",
        step.batches(), step.window_steps());
  }
  const core::Traced traced(core::Activity::kData, "saving a checkpoint");
  saver_.wait();
  const OrdinaryTensors ordinary;
  PreparedModels& models = training_->models();
  const auto optimizers = training_->optimizers();
  if (std::ranges::any_of(optimizers, &OptimizerRecord::has_own_state)) models.average_replicas();

  state::Saver::Order order{
      .folder = tidied(folder),
      .options = options,
      .step = options.step.value_or(training_->steps()),
      .whole_tensors = training_->settings().fsdp_state_dict_type == StateDictType::kFull};
  if (options.asynchronous && training_->state_store().is_on_disk() && !optimizers.empty()) {
    order.options.asynchronous = false;
    if (!std::exchange(has_mentioned_blocking_, true) && models.process_group().rank() == 0) {
      core::warn(
          "saves are not asynchronous under --optimizer-state-dir, since that would take a copy of "
          "the state in memory");
    }
  }
  state::Part own{state::kRanksPart};
  capture_objects(order.state, own);
  order.state["loaders"] = loaders_.capture(!optimizers.empty(), own);
  const core::NoInterception own_operators;
  capture_models(order, own);
  order.state["optimizers"] = json::array();
  for (std::size_t i = 0; i < optimizers.size(); ++i) {
    order.state["optimizers"].push_back(state::capture_optimizer(
        models, *optimizers[i], state::part_name("optimizer", i), order.parts, own));
  }
  state::capture_progress(*training_, order.state, own);
  order.parts.push_back(std::move(own));
  return saver_.save(std::move(order));
}

void CheckpointManager::capture_models(state::Saver::Order& order, state::Part& own) const {
  const PreparedModels& models = training_->models();
  order.state["models"] = json::array();
  for (const PreparedModels::Listing& model : models.catalogue()) {
    const std::string name = state::part_name("model", order.state["models"].size());
    order.state["models"].push_back(
        state::capture_buffers(models.process_group(), model, name, own));
    const BaseChecksums left_out =
        state::capture_adapters(models, model, order.state["models"].back());
    state::capture_packing(model, left_out, order.state["models"].back());
    state::Part weights{name};
    for (const core::ModelTensor& entry : model.named_tensors.tensors) {
      if (left_out.contains(entry.name())) continue;
      const core::Shard* shard = models.shard_of(entry.tensor);
      // A forward pass since the last backward one may have changed a buffer, differently on each
      // rank.
      weights.entries.push_back({entry.name(), entry.tensor.sizes().vec(),
                                 shard != nullptr ? shard->local : entry.tensor, shard,
                                 /*is_from_first_replica=*/!entry.is_parameter});
    }
    order.parts.push_back(std::move(weights));
  }
}

void CheckpointManager::capture_objects(json& state, state::Part& own) const {
  const int rank = training_->models().process_group().rank();
  state["objects"] = json::array();
  for (const auto& [name, object] : objects_) {
    const std::string prefix = object_prefix(state["objects"].size(), rank);
    state["objects"].push_back({{"name", name}, {"per_rank", object.is_per_rank}});
    // All ranks ask, in case the answer takes a collective.
    for (const auto& [key, tensor] : object.get()) {
      if (!tensor.defined()) fail("cannot save '{}' of '{}': the tensor is undefined", key, name);
      const at::Tensor values =
          core::provider_of(tensor)
              ? tensor.clone()
              : core::unsliced(tensor, "saving a registered object").to_dense();
      if (rank == 0 || object.is_per_rank) state::add_whole(own, prefix + key, values);
    }
  }
}

std::optional<std::uint64_t> CheckpointManager::load(const std::filesystem::path& given,
                                                     const LoadStateOptions& options,
                                                     bool may_start_afresh) {
  saver_.wait();
  const std::filesystem::path path = tidied(given);
  // A folder that this job is going to save to is locked before it has a checkpoint.
  saver_.lock(
      path, may_start_afresh && !state::CheckpointDirectory::Item::named(path.filename().string()));
  std::optional<std::uint64_t> step;
  state::load_newest(training_->models().process_group(), path, saver_.damaged(),
                     [&](state::Reader& reader, const std::filesystem::path& found) {
                       restore(reader, found, options);
                       step = reader.manifest().step;
                       saver_.go_on_from(reader.manifest());
                     });
  if (step) return step;
  if (!may_start_afresh) state::fail_no_checkpoint(given);
  // The first save would be refused too, but only after the steps before it.
  for (const auto& record : training_->optimizers()) state::require_savable(record->optimizer);
  loaders_.take_samples();
  return std::nullopt;
}

void CheckpointManager::restore(state::Reader& reader, const std::filesystem::path& path,
                                const LoadStateOptions& options) {
  const OrdinaryTensors ordinary;
  const state::Manifest& manifest = reader.manifest();
  const std::function<void()> undo_reshaping = training_->reshape_lists(
      [&](std::size_t model, const std::string& name) -> std::optional<std::vector<std::int64_t>> {
        const state::SavedPart& saved = manifest.part(state::part_name("model", model));
        if (!saved.contains(name)) return std::nullopt;
        return saved.at(name).shape;
      });
  try {
    restore_into_present_shapes(reader, path, options);
  } catch (const Error&) {
    undo_reshaping();
    throw;
  }
}

void CheckpointManager::restore_into_present_shapes(state::Reader& reader,
                                                    const std::filesystem::path& path,
                                                    const LoadStateOptions& options) {
  PreparedModels& models = training_->models();
  state::LoadPlan load_plan(reader.manifest(), models.job());
  const auto optimizers = training_->optimizers();
  try {
    if (state::list_of(load_plan, "models", models.catalogue().size()) != nullptr) {
      for (std::size_t i = 0; i < models.catalogue().size(); ++i) restore_model(i, load_plan);
    }
    const json* saved = state::list_of(load_plan, "optimizers", optimizers.size());
    for (std::size_t i = 0; saved != nullptr && i < optimizers.size(); ++i) {
      state::restore_optimizer(models, training_->state_store(), *optimizers[i],
                               state::part_name("optimizer", i), saved->at(i), load_plan);
    }
    load_plan.afterwards([&] { training_->note_load(); });
    restore_objects(load_plan);
    loaders_.restore(options, load_plan);
    // Last, because an object may draw random numbers while it loads.
    state::restore_progress(*training_, load_plan);
  } catch (const json::exception& error) {
    throw state::Damaged(
        fmt::format("{} is not a valid manifest: {}", state::kManifestName, error.what()));
  }
  load_plan.carry_out(models.process_group(), reader, path);
}

void CheckpointManager::restore_model(std::size_t index, state::LoadPlan& load_plan) const {
  const PreparedModels& models = training_->models();
  const PreparedModels::Listing& model = models.catalogue()[index];
  const state::Manifest& manifest = load_plan.manifest();
  const std::string name = state::part_name("model", index);
  const json& stated = manifest.state.at("models").at(index);
  state::restore_buffers(models.process_group(), model, name, stated, load_plan);
  const BaseChecksums left_out = state::check_adapters(models, model, stated, load_plan);
  state::restore_packing(models, model, left_out, stated, load_plan);
  std::set<std::string> used;
  for (const core::ModelTensor& entry : model.named_tensors.tensors) {
    used.insert(entry.name());
    if (!entry.is_parameter || left_out.contains(entry.name())) continue;
    const core::Shard* shard = models.shard_of(entry.tensor);
    load_plan.fill(name, entry.name(), entry.tensor.sizes(),
                   shard != nullptr ? shard->local : entry.tensor, shard);
  }
  for (const auto& [saved, tensor] : manifest.part(name)) {
    if (!used.contains(saved)) {
      load_plan.object(fmt::format("its {} has '{}', which this one lacks", name, saved));
    }
  }
}

void CheckpointManager::restore_objects(state::LoadPlan& load_plan) const {
  const state::Manifest& manifest = load_plan.manifest();
  const int ranks = training_->models().process_group().size();
  const json& list = manifest.state.at("objects");
  for (const auto& [name, object] : objects_) {
    if (std::ranges::none_of(list, [&](const json& saved) { return saved.at("name") == name; })) {
      load_plan.object(fmt::format("it lacks the registered '{}'", name));
    }
  }
  for (std::size_t index = 0; index < list.size(); ++index) {
    const std::string name = list[index].at("name");
    const bool is_per_rank = list[index].at("per_rank");
    if (!objects_.contains(name)) {
      load_plan.object(fmt::format("it has '{}', which is not registered here", name));
      continue;
    }
    if (is_per_rank && manifest.ranks == ranks && !load_plan.has_same_ranks()) {
      load_plan.object(fmt::format("it has '{}' for each rank under {}", name,
                                   load_plan.describe_other_ranks()));
      continue;
    }
    if (is_per_rank && manifest.ranks != ranks) {
      load_plan.object(fmt::format("it has '{}' for each of {} ranks, and here are {}", name,
                                   manifest.ranks, ranks));
      continue;
    }
    TensorMap values;
    const state::SavedPart& saved = manifest.part(state::kRanksPart);
    for (int owner = 0; owner < (is_per_rank ? ranks : 1); ++owner) {
      const std::string prefix = object_prefix(index, owner);
      for (auto entry = saved.lower_bound(prefix);
           entry != saved.end() && entry->first.starts_with(prefix); ++entry) {
        const at::Tensor tensor =
            load_plan.fetch(entry->first, [=](int rank) { return !is_per_rank || rank == owner; });
        if (tensor.defined()) values[entry->first.substr(prefix.size())] = tensor;
      }
    }
    load_plan.afterwards([&object = objects_.at(name), values] { object.set(values); });
  }
}

}  // namespace muster::detail

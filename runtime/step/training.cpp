#include "runtime/step/training.h"

#include <c10/util/ScopeExit.h>

#include "base/error_channel.h"
#include "base/fail.h"
#include "core/text.h"
#include "core/torch/autocast.h"
#include "core/torch/model_autocast.h"
#include "runtime/data/loop_position.h"
#include "runtime/models/torchscript.h"
#include "runtime/optim/groups.h"
#include "runtime/optim/owners.h"
#include "runtime/ranks/random_streams.h"
#include "runtime/step/training_settings.h"

namespace muster::detail {
namespace {

template <typename Function>
std::shared_ptr<void> at_scope_end(Function function) {
  return {nullptr, [function = std::move(function)](void* /*unused*/) { function(); }};
}

std::unordered_set<const void*> addresses_of(const std::vector<at::Tensor>& tensors) {
  std::unordered_set<const void*> addresses;
  for (const at::Tensor& tensor : tensors) addresses.insert(tensor.unsafeGetTensorImpl());
  return addresses;
}

}  // namespace

Training::Training(Job& job, const AcceleratorOptions& options)
    : options_(options),
      models_(job, settings_with(job, options)),
      watcher_([this](const core::BackwardCall& call) { return take_pass(call); }) {
  if (compute_type(settings())) core::autocast_losses_to_float32(job.world->device().type());
  if (settings().mixed_precision == Precision::kFp16) scaler_.emplace(options.loss_scale);
  models_.watch_optimizers([this] {
    Optimizers alike;
    for (const auto& record : optimizers()) {
      if (!record->has_own_state) alike.push_back(&record->optimizer);
    }
    return alike;
  });
}

Training::~Training() {
  set_autocast(std::nullopt);
  forget_owner(*this);
}

void Training::add_model(ModuleRef model, const PrepareOptions& options,
                         const StagePlacement& placement) {
  if (const torch::jit::Module* script = model.script()) {
    make_trainable(*script, models_.process_group().device());
    model = mirrors_.emplace_back(mirror_of(*script));
  }
  const torch::nn::Module& module = model.get();
  {
    const core::AutocastScope full_precision(models_.process_group().device().type(), std::nullopt);
    models_.add(module, options, placement);
  }
  checkpointing_.add(module.parameters());
  late_tensors_.add(module);
  random_streams::tie_model_parallel_ranks(models_.job().model_parallel());
  input_.add_model(module.parameters());
  take_in_model(models_.catalogue().size() - 1);
  if (compute_type(settings()) && options_.autocast_after_prepare) core::heed_model_autocast();
}

void Training::take_in_model(std::size_t place) {
  apply_sync();
  set_autocast(compute_type(settings()));
  for (const auto& [name, parameter] : models_.catalogue().at(place).parameters) {
    note_owner(shared_from_this(), parameter);
    note_owner(shared_from_this(), models_.trained_tensor(parameter));
  }
}

void Training::set_autocast(std::optional<at::ScalarType> dtype) const {
  if (!compute_type(settings()) || !options_.autocast_after_prepare) return;
  for (const PreparedModels::Listing& model : models_.catalogue()) {
    for (const core::ModelTensor& entry : model.named_tensors.tensors) {
      if (!entry.shown().is_floating_point()) continue;
      core::set_model_autocast(entry.shown(), dtype);
      for (const at::Tensor& twin : entry.twins) core::set_model_autocast(twin, dtype);
    }
  }
}

void Training::join_window(OptimizerRecord& record) const {
  if (record.zeroing.is_collecting() || !state_.is_accumulating()) return;
  record.zeroing.open_window(state_, gradients_seen_by(record));
}

void Training::clear() {
  checkpointing_.clear();
  late_tensors_.clear();
  lists_.clear();
  guard_.reset();
  probe_.reset();
  strays_.clear();
  set_autocast(std::nullopt);
  forget_owner(*this);
  models_.clear();
  mirrors_.clear();
  registry_ = {};
  in_window_.clear();
  state_.close_window();
  input_.clear();
}

int Training::tell_window_steps() {
  has_told_window_steps_ = true;
  return state_.window_steps();
}

void Training::start_window() {
  in_window_.clear();
  state_.start_window(state_.has_unspent_pass() && registry_.sees_all_steps() &&
                      !models_.with_gradients().empty());
  for (const auto& record : registry_.all_optimizers()) record->zeroing.start_afresh();
}

void Training::correct_window(double factor) {
  if (factor == 1) return;
  if (state_.has_pass_before_window()) {
    fail(
        "an accumulation window began with the gradients of an earlier backward pass, which its "
        "weights would rescale too; step or call the optimizer's zero_grad() before the window, or "
        "make that pass inside accumulate()");
  }
  models_.scale_gradients(factor);
}

std::shared_ptr<void> Training::accumulate(std::optional<double> weight) {
  if (state_.is_in_batch()) {
    fail("accumulate() was called while its last result still lives; use one for each batch");
  }
  refuse_unseen_update();
  follow_lists();
  if (state_.window_is_open()) require_window_intact();
  guard_.reset();
  if (!state_.window_is_open()) start_window();
  const std::optional<LoopPosition> loop = training_loop(models_.process_group());
  weight = input_.start_batch(weight);
  const bool is_last =
      state_.is_one_batch_short() || (options_.sync_with_dataloader && loop && loop->is_last);
  const WindowWeights::Factors factors = window_weights_.add_batch(state_, weight, is_last);
  state_.begin_batch(is_last);
  std::shared_ptr<void> scope = at_scope_end([self = shared_from_this()] { self->end_batch(); });
  correct_window(factors.for_earlier_gradients);
  if (!is_last && state_.batches() == 1) {
    for (const auto& record : registry_.all_optimizers()) {
      record->zeroing.open_window(state_, gradients_seen_by(*record));
    }
  }

  batch_ = {factors.for_loss};
  if (state_.window_steps() > 1) batch_.gradients_before = addresses_of(models_.shown_gradients());
  // For a pass whose graph shows no parameter, because they are all in nested ones.
  models_.gradient_factor().set(factors.for_loss);
  gradients_accounted_for_ = models_.gradient_factor().seen();
  apply_sync();
  if (state_.batches() > 1) guard_gradients();
  return scope;
}

void Training::end_batch() {
  state_.end_batch();
  models_.gradient_factor().set(1);
  gradients_accounted_for_ = models_.gradient_factor().seen();
  apply_sync();
}

void Training::end_accumulation() {
  if (!state_.window_is_open()) return;
  require_window_intact();
  state_.close_window();
  const double correction = window_weights_.close();
  correct_window(correction);
  if (state_.is_in_batch()) {
    batch_.loss_factor *= correction;
    models_.gradient_factor().set(batch_.loss_factor);
  }
  apply_sync();
  // The program may read or clip them next.
  if (!state_.is_under_no_sync()) complete_gradients();
  guard_gradients();
  probe_.reset();
}

std::shared_ptr<void> Training::no_sync() {
  state_.enter_no_sync();
  apply_sync();
  return at_scope_end([self = shared_from_this()] {
    self->state_.leave_no_sync();
    self->apply_sync();
  });
}

std::shared_ptr<void> Training::no_early_steps() {
  ++early_step_bans_;
  return at_scope_end([this] { --early_step_bans_; });
}

void Training::reserve_state(const OptimizerRecord& record) {
  if (!state_store_.is_on_disk()) return;
  std::size_t bytes = 0;
  for (const auto& other : registry_.all_optimizers()) {
    const bool is_alive = other->is_prepared || other.get() == &record;
    if (is_alive && !other->is_custom) bytes += disk_bytes_of(state_store_, other->optimizer);
  }
  state_store_.reserve(bytes);
}

void Training::apply_sync(bool forced, core::EarlyStep* early_step) {
  using When = core::Sync::When;
  When when = When::kNow;
  if (state_.phase() == StepState::Phase::kEarlyBatch && options_.sync_each_batch != true) {
    when = options_.sync_each_batch ? When::kLater : When::kLaterIfFree;
  }
  if (state_.is_under_no_sync()) when = When::kLater;
  models_.set_sync({.when = forced ? When::kNow : when,
                    .replicas_stay_apart = local_sgd_steps_ > 0,
                    .is_inside_window = state_.window_is_open(),
                    .loss_scale = scaler_ ? scaler_->scale() : 1,
                    .early_step = early_step});
}

void Training::local_sgd(int steps, const std::function<void()>& body) {
  if (steps < 1) fail("local_sgd() was given {} steps; it needs 1 or more", steps);
  if (local_sgd_steps_ > 0) fail("local_sgd() was called inside local_sgd()");
  if (settings().pp_size > 1) fail("Local SGD does not go with a pipeline; leave out --pp-size");
  const int ranks = models_.process_group().size();
  const auto has_all = [&](const core::ProcessGroup* holders) { return holders->size() == ranks; };
  if (ranks > 1 && std::ranges::any_of(models_.holder_groups(), has_all) &&
      !std::exchange(has_mentioned_local_sgd_, true) && models_.process_group().rank() == 0) {
    core::warn(
        "all ranks share one replica of the model, so Local SGD has no effect; it needs DDP or "
        "hybrid sharding");
  }
  {
    const auto restore = c10::make_scope_exit([&] {
      local_sgd_steps_ = 0;
      apply_sync();
    });
    local_sgd_steps_ = steps;
    apply_sync();
    body();
  }
  models_.average_replicas();
}

std::uint64_t Training::gradients_seen_by(const OptimizerRecord& record) const {
  std::uint64_t seen = 0;
  if (state_.window_steps() == 1) return seen;
  for (const at::Tensor& trained : record.trained) seen += models_.gradients_seen(trained);
  return seen;
}

void Training::note_use_of_gradients(const std::vector<at::Tensor>& trained) {
  if (!state_.awaits_batch()) {
    guard_.reset();
    own_gradients_.note_used();
    const std::unordered_set<const void*> used = addresses_of(trained);
    std::erase_if(in_window_, [&](const at::Tensor& tensor) {
      return used.contains(tensor.unsafeGetTensorImpl());
    });
  }
  state_.note_use();
}

void Training::before_load() {
  follow_lists();
  for (const auto& record : optimizers()) adopt_parameters(*this, *record);
}

void Training::complete_gradients() {
  // For another optimizer, whose step would hide that of the program's own.
  if (probe_ && !registry_.not_seen_stepping().empty() && probe_->sees_change()) {
    refuse_unseen_update();
  }
  adopt_new_groups();
  if (const auto loop = training_loop(models_.process_group());
      !state_.is_in_batch() && loop && loop->is_joined &&
      models_.gradient_factor().seen() != gradients_accounted_for_) {
    fail(
        "in a loop over join_uneven_inputs(), call Accelerator::backward and not the loss's own, "
        "which would count the batches that only fill a gap");
  }
  const auto restore = c10::make_scope_exit([&] { apply_sync(); });
  apply_sync(/*forced=*/true);
  models_.share_unsynced();
  if (probes_own_gradients_ && settings().gradient_clipping <= 0) probe_.reset();
  own_gradients_.note_shared(/*by_pass=*/false);
}

void Training::note_step(OptimizerRecord& record) {
  ++record.steps;
  input_.note_step();
  if (local_sgd_steps_ == 0) stragglers_.note_step();
  const bool had_probe = std::exchange(probe_, std::nullopt).has_value();
  if (steps_taken_ == 0 && settings().is_elastic()) {
    error_channel::send({&error_channel::kStepped, 1});
  }
  if (steps_taken_++ == 0 && models_.process_group().rank() == 0) mention_unused_settings();
  ++stray_time_;
  if (record.steps == 1 && models_.process_group().rank() == 0) mention_plain_state(record);
  registry_.note_step(record);
  record.has_own_state |= local_sgd_steps_ > 0;
  const auto interval = static_cast<std::uint64_t>(std::max(local_sgd_steps_, 1));
  if (record.has_own_state && record.steps % interval == 0) models_.average_replicas();
  if (had_probe && !registry_.sees_all_steps()) start_probe(probes_own_gradients_);
  if (after_step_) after_step_();
}

void Training::note_load() {
  guard_.reset();
  probe_.reset();
  strays_.clear();
  in_window_.clear();
  for (const auto& record : optimizers()) record->stepped_early.clear();
  note_use_of_gradients({});
  state_.close_window();
  apply_sync();
  const std::vector<at::Tensor> trained = models_.trained_tensors();
  for (const at::Tensor& tensor : trained) {
    tensor.mutable_grad().reset();
    models_.clear_unsynced(tensor);
  }
  models_.settle_gradients();
  models_.note_step(trained);
}

}  // namespace muster::detail

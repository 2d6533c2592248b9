// What Training does round a backward pass.

#include <c10/util/ScopeExit.h>

#include "base/fail.h"
#include "core/autograd/tied_embeddings.h"
#include "core/torch/autocast.h"
#include "core/trace.h"
#include "runtime/optim/groups.h"
#include "runtime/optim/owners.h"
#include "runtime/step/training.h"
#include "runtime/step/training_settings.h"

namespace muster::detail {
namespace {

/// The one whose `backward` this thread is in.
thread_local const Training* asked_for_pass = nullptr;

bool has_trainable(const PreparedModels::Listing& model) {
  return std::ranges::any_of(model.named_tensors.parameters, &at::Tensor::requires_grad);
}

}  // namespace

void Training::backward(const at::Tensor& loss, bool retain_graph) {
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(asked_for_pass, this)] { asked_for_pass = outer; });
  loss.backward({}, retain_graph);
}

void Training::backward_in_parts(std::optional<double> weight,
                                 const std::function<void(double)>& run) {
  const auto restore = c10::make_scope_exit([this, outer = std::exchange(asked_for_pass, this)] {
    asked_for_pass = outer;
    is_in_parts_ = false;
    weight_of_parts_.reset();
  });
  weight_of_parts_ = weight;
  is_in_parts_ = true;
  take_pass({.accumulates = true, .run = run, .has_collectives = [] { return true; }});
}

bool Training::take_pass(const core::BackwardCall& call) {
  if (asked_for_pass != nullptr && asked_for_pass != this) return false;
  if (is_in_parts_ && !call.leaves.empty()) {
    if (!call.accumulates) return false;
    fail("a layer of a pipeline has called backward(); leave a 'loss', and step() does that");
  }
  if (std::this_thread::get_id() == thread_) follow_lists();
  const auto is_own = [&](const at::Tensor& leaf) { return owner_of(leaf).get() == this; };
  std::vector<at::Tensor> strays = call.leaves;
  const bool has_own = std::erase_if(strays, is_own) > 0;
  if (!call.accumulates) {
    if (has_own && std::this_thread::get_id() == thread_) before_own_gradients(call, strays);
    return false;
  }
  if (asked_for_pass == nullptr && !has_own) {
    // With nothing of its own to train, it may be the frozen base of what this pass is for.
    if (std::this_thread::get_id() == thread_ && !models_.catalogue().empty() &&
        std::ranges::none_of(models_.catalogue(), has_trainable)) {
      refuse_trained_strays(call.leaves);
    }
    return false;
  }

  adopt_new_groups();
  std::erase_if(strays, is_own);
  if (state_.is_in_batch()) require_window_intact();
  guard_.reset();
  refuse_unseen_update();
  refuse_trained_strays(strays);
  // `set_data` takes it away.
  set_autocast(compute_type(settings()));
  run_pass(call, strays);
  own_gradients_.note_shared(/*by_pass=*/true);
  guard_gradients();
  probe_.reset();
  const bool has_settings = settings().gradient_clipping > 0 || scaler_ ||
                            state_.window_is_open() ||
                            (state_.window_steps() > 1 && !state_.has_had_batch());
  if (has_settings && !registry_.sees_all_steps()) start_probe(/*for_own_gradients=*/false);
  return true;
}

void Training::before_own_gradients(const core::BackwardCall& call,
                                    const std::vector<at::Tensor>& strays) {
  refuse_trained_strays(strays);
  if (probe_ && !probes_own_gradients_) return;
  refuse_unseen_update();
  const bool has_optimizer =
      !registry_.all_optimizers().empty() || std::ranges::any_of(call.leaves, has_unmet_optimizer);
  const bool needs_step = settings().gradient_clipping > 0 ||
                          (models_.data_parallel().size() > 1 && local_sgd_steps_ == 0);
  if (has_optimizer && needs_step && !registry_.sees_all_steps()) {
    start_probe(/*for_own_gradients=*/true);
  }
}

void Training::start_probe(bool for_own_gradients) {
  std::vector<at::Tensor> unwatched = registry_.all_optimizers().empty()
                                          ? models_.trained_tensors()
                                          : registry_.not_seen_stepping();
  std::erase_if(unwatched, [](const at::Tensor& tensor) { return !tensor.requires_grad(); });
  probe_.emplace(std::move(unwatched));
  probes_own_gradients_ = for_own_gradients;
}

bool Training::may_step_early() const {
  const Settings& given = settings();
  return given.fsdp_step_in_backward && given.gradient_clipping <= 0 && given.tp_size == 1 &&
         !scaler_ && state_.window_steps() == 1 && !state_.is_under_no_sync() &&
         local_sgd_steps_ == 0 && !is_in_parts_ && early_step_bans_ == 0;
}

void Training::run_pass(const core::BackwardCall& call, const std::vector<at::Tensor>& strays) {
  std::optional<core::Traced> traced;
  if (!is_in_parts_) traced.emplace(core::Activity::kBackward, "backward");
  const core::AutocastScope full_precision(models_.process_group().device().type(), std::nullopt);
  const double in_window = state_.is_in_batch() ? batch_.loss_factor : plain_loss_factor();
  const double factor = in_window * input_.start_backward(state_.is_in_batch(), weight_of_parts_);
  const double scale = scaler_ ? scaler_->scale() : 1;
  const bool steps_early = may_step_early() && !optimizers().empty();
  if (steps_early) {
    reserve_state(*optimizers().front());
    early_steps_.start_pass(registry_);
  }
  apply_sync(/*forced=*/false, steps_early ? &early_steps_ : nullptr);
  core::GradientFactor& hooks = models_.gradient_factor();
  const auto restore = c10::make_scope_exit([&, outer = hooks.get()] {
    early_steps_.end_pass();
    hooks.set(outer);
    gradients_accounted_for_ = hooks.seen();
  });
  // A batch of no weight gives no gradients, unless other ranks' losses depend on its rows.
  const bool has_collectives = call.has_collectives();
  const bool is_dropped = factor == 0 && !has_collectives;
  hooks.set(is_dropped ? 0 : 1 / scale);
  const std::shared_ptr<void> unscaled = core::multiply_gradients_of(strays, hooks.get());
  // It adds in another order than LibTorch, and the rules of model parallelism have no sparse form.
  const std::shared_ptr<void> spared =
      settings().cpu_matmul != CpuMatmul::kLibtorch && settings().model_parallel_size() == 1
          ? core::spare_tables_of_tied_embeddings(call.roots)
          : nullptr;
  models_.backward([&] { call.run(is_dropped ? 1 : factor * scale); }, has_collectives);
  ++backward_calls_;
  state_.note_pass();
  if (state_.window_is_open()) in_window_ = models_.with_gradients();
}

void Training::adopt_new_groups() {
  for (const auto& record : optimizers()) {
    const auto is_known = [&](const at::Tensor& trained) { return models_.knows(trained); };
    if (record->optimizer.size() != record->trained.size() ||
        (!lists_.empty() && !std::ranges::all_of(record->trained, is_known))) {
      adopt_parameters(*this, *record);
    }
  }
}

void Training::share_for_reading(bool are_own) {
  if ((are_own || state_.has_kept_back()) && !state_.window_is_open() &&
      !state_.is_under_no_sync()) {
    complete_gradients();
  }
}

void Training::guard_gradients() {
  guard_.reset();
  if (!state_.awaits_batch() && !scaler_) return;
  using Reason = core::GradientGuard::Reason;
  const Reason if_closed =
      state_.awaits_batch() ? Reason::kAwaitLastPass : Reason::kMayHaveOverflowed;
  guard_.emplace(models_.shown_gradients(),
                 state_.window_is_open() ? Reason::kUnfinished : if_closed);
}

double Training::plain_loss_factor() {
  if (state_.window_is_open()) {
    fail(
        "backward() was called outside accumulate(), after {} of a window's {} batches; call it "
        "while the result of accumulate() lives, or call end_accumulation() first",
        state_.batches(), state_.window_steps());
  }
  start_window();
  return 1;
}

}  // namespace muster::detail

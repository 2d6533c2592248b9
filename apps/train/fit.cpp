#include "apps/train/fit.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <iostream>

#include "apps/train/checkpoints.h"
#include "apps/train/optimizers.h"
#include "apps/train/progress.h"
#include "models/label_loss.h"

namespace muster::train {
namespace {

using Clock = std::chrono::steady_clock;
using Loader = DataLoader<TokenBatch>;

LoaderOptions loader_options(const Arguments& arguments) {
  return {.batch_size = static_cast<std::size_t>(arguments.batch_size),
          .shuffle = arguments.shuffle,
          .seed = arguments.seed,
          .split_batches = arguments.split_batches,
          .dispatch_batches = arguments.dispatch_batches,
          .num_workers = arguments.num_workers};
}

torch::Tensor loss_of(models::LanguageModel& model, const TokenBatch& batch,
                      LossReduction reduction) {
  // In a decoder alone, padding on the right is hidden by the causal mask.
  const bool needs_mask = model.traits().has_encoder() && batch.mask;
  return models::label_loss(model, {batch.ids, needs_mask ? *batch.mask : torch::Tensor()},
                            batch.targets, reduction);
}

/// The sum of the losses, and the number of labels, for each row.
torch::Tensor row_losses(models::LanguageModel& model, const TokenBatch& batch) {
  return torch::stack({loss_of(model, batch, LossReduction::kNone).sum(1, false, torch::kDouble),
                       batch.targets.ne(models::kIgnoredLabel).sum(1, false, torch::kDouble)},
                      1);
}

class Run {
 public:
  Run(Accelerator& accelerator, models::LanguageModel& model, Checkpoints& checkpoints,
      TokenDataset dataset, std::optional<TokenDataset> held_out, const Arguments& arguments)
      : accelerator_(accelerator),
        model_(model),
        checkpoints_(checkpoints),
        arguments_(arguments),
        held_out_(std::move(held_out)),
        loader_(accelerator.prepare(std::move(dataset), loader_options(arguments))),
        steps_(arguments.steps.value_or(
            ((std::ssize(loader_) - 1) / accelerator.gradient_accumulation_steps()) + 1)),
        optimizers_(accelerator, model, arguments, steps_) {}

  bool train() {
    // Each data-parallel rank drops out different elements.
    set_seed(arguments_.seed + 1, {.device_specific = true});
    resume();
    if (accelerator_.is_main_process()) progress_.emplace(step_, steps_, arguments_.metrics);
    if (!arguments_.log_with.empty()) start_trackers();
    bool is_finished = true;
    const auto loop = [&] { is_finished = take_steps(); };
    arguments_.local_sgd_steps ? accelerator_.local_sgd(*arguments_.local_sgd_steps, loop) : loop();
    accelerator_.wait_for_save();
    if (!arguments_.log_with.empty()) accelerator_.end_training();
    progress_.reset();
    return is_finished;
  }

 private:
  /// After the first, which is slow.
  static constexpr std::int64_t kProfiledSteps = 5;

  void resume() {
    const std::optional<std::uint64_t> step = checkpoints_.resume(loader_, steps_);
    if (!step) {
      if (arguments_.resume) say("no checkpoint yet, so starting afresh");
      return;
    }
    step_ = static_cast<std::int64_t>(*step);
    optimizers_.refresh_rates();
    say(fmt::format("resuming after step {}", step_));
  }

  void start_trackers() {
    accelerator_.init_trackers(kProjectName, {.log_with = arguments_.log_with,
                                              .logging_dir = arguments_.logging_dir,
                                              .config = {{"model", arguments_.model.string()},
                                                         {"batch_size", arguments_.batch_size},
                                                         {"lr", arguments_.lr},
                                                         {"steps", steps_},
                                                         {"ranks", accelerator_.num_processes()}}});
  }

  bool take_steps() {
    const bool saves = !arguments_.checkpoint_dir.empty();
    const bool profiles = !arguments_.profile.empty() && step_ < steps_;
    const std::int64_t profile_from = std::min(step_ + 1, steps_ - 1);
    const std::int64_t profile_until = std::min(profile_from + kProfiledSteps, steps_);
    bool is_preempted = saves && accelerator_.preempted();
    while (step_ < steps_ && !is_preempted) {
      if (profiles && step_ == profile_from) accelerator_.start_profile();
      const StepResult result = take_step();
      ++step_;
      if (profiles && step_ == profile_until) {
        for (const std::string& line :
             accelerator_.gather_object(accelerator_.stop_profile(arguments_.profile))) {
          say(line);
        }
      }
      report(result);
      if (held_out_ && is_due(arguments_.eval_every)) evaluate(*held_out_);
      is_preempted = saves && accelerator_.preempted();
      const bool saves_now = saves && (is_preempted || is_due(arguments_.checkpoint_every));
      if (saves_now || step_ == steps_) require_finite_weights();
      if (saves_now) save();
    }
    if (step_ < steps_) say(fmt::format("stopping after step {}; go on with --resume", step_));
    return step_ == steps_;
  }

  bool is_due(std::int64_t every) const {
    return step_ == steps_ || (every > 0 && step_ % every == 0);
  }

  /// Rows that only keep the ranks even have no labels.
  TokenBatch next_batch() {
    if (batch_) ++*batch_;
    while (!batch_ || *batch_ == loader_.end()) batch_ = loader_.begin();
    TokenBatch batch = **batch_;
    const auto real = static_cast<std::int64_t>(loader_.batch_info().real_examples);
    if (real < batch.targets.size(0)) {
      batch.targets = batch.targets.clone();
      batch.targets.slice(0, real).fill_(models::kIgnoredLabel);
    }
    return batch;
  }

  StepResult take_step() {
    const auto start = Clock::now();
    StepResult result{.lr = optimizers_.rate()};
    torch::Tensor losses =
        torch::zeros({}, torch::device(accelerator_.device()).dtype(torch::kDouble));
    std::int64_t all_labels = 0;
    for (bool is_done = false; !is_done; is_done = accelerator_.sync_gradients()) {
      const TokenBatch batch = next_batch();
      // Batches can have different numbers of labels, and each label is to count once.
      const auto labels = batch.targets.ne(models::kIgnoredLabel).sum().item<std::int64_t>();
      const Scope window = accelerator_.accumulate(labels);
      const torch::Tensor loss = loss_of(model_, batch, LossReduction::kMean);
      accelerator_.backward(loss);
      if (labels > 0) losses.add_(loss.detach(), labels);
      all_labels += labels;
      result.tokens += batch.ids.numel() * accelerator_.data_parallel_group().size();
    }
    if (arguments_.max_grad_value > 0) {
      accelerator_.clip_grad_value_(model_.parameters(), arguments_.max_grad_value);
    }
    if (arguments_.max_grad_norm > 0) {
      accelerator_.clip_grad_norm_(model_.parameters(), arguments_.max_grad_norm);
    }
    optimizers_.step();

    const torch::Tensor sums =
        accelerator_.reduce(torch::stack({losses, torch::full_like(losses, all_labels)})).cpu();
    result.loss = sums[0].item<double>() / std::max(sums[1].item<double>(), 1.0);
    result.was_skipped = optimizers_.step_was_skipped();
    result.seconds = std::chrono::duration<double>(Clock::now() - start).count();
    return result;
  }

  [[noreturn]] void refuse_divergence(const std::string& symptom) {
    accelerator_.wait_for_save();  // It may be the last good one.
    throw Error(fmt::format(
        "{} at step {}, so this step was not saved; try a lower --lr, or --max-grad-norm", symptom,
        step_));
  }

  /// The loss is from before the update, and a save may prune the last good checkpoint.
  void require_finite_weights() {
    const bool is_finite = optimizers_.are_weights_finite();
    if (!std::ranges::all_of(accelerator_.gather_object(is_finite), std::identity())) {
      refuse_divergence("some weights are not finite");
    }
  }

  void report(const StepResult& result) {
    if (!std::isfinite(result.loss)) refuse_divergence(fmt::format("the loss is {}", result.loss));
    if (progress_) progress_->add(result);
    log({{"loss", result.loss}, {"lr", result.lr}, {"seconds", result.seconds}});
  }

  void evaluate(const TokenDataset& dataset) {
    LoaderOptions options = loader_options(arguments_);
    options.shuffle = false;
    const torch::NoGradGuard no_grad;
    model_.eval();
    torch::Tensor sums = torch::zeros({2}, torch::kDouble);
    for (const auto& batch : accelerator_.prepare(dataset, options)) {
      sums += accelerator_.gather_for_metrics(row_losses(model_, batch)).sum(0).cpu();
    }
    model_.train();
    const double loss = sums[0].item<double>() / std::max(sums[1].item<double>(), 1.0);
    say(fmt::format("step {}: held-out loss {:.6f}", step_, loss));
    log({{"eval_loss", loss}});
  }

  void save() {
    checkpoints_.save(static_cast<std::uint64_t>(step_),
                      [this](const std::filesystem::path& path) { say("saved " + path.string()); });
  }

  void log(const LogValues& values) {
    if (!arguments_.log_with.empty()) accelerator_.log(values, step_);
  }

  void say(const std::string& line) {
    if (progress_) {
      progress_->say(line);
    } else if (accelerator_.is_main_process()) {
      std::cout << line << '\n' << std::flush;
    }
  }

  Accelerator& accelerator_;
  models::LanguageModel& model_;
  Checkpoints& checkpoints_;
  const Arguments& arguments_;
  std::optional<TokenDataset> held_out_;

  Loader loader_;
  std::int64_t steps_;
  Optimizers optimizers_;
  std::int64_t step_ = 0;
  std::optional<Loader::Iterator> batch_;
  /// On rank 0.
  std::optional<Progress> progress_;
};

}  // namespace

bool fit(Accelerator& accelerator, models::LanguageModel& model, const hub::ModelFolder& folder,
         TokenDataset dataset, std::optional<TokenDataset> held_out, const Arguments& arguments) {
  Checkpoints checkpoints(accelerator, folder, model.name(), dataset, arguments);
  return Run(accelerator, model, checkpoints, std::move(dataset), std::move(held_out), arguments)
      .train();
}

}  // namespace muster::train

#include "apps/train/fit.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <iostream>

#include "apps/train/batches.h"
#include "apps/train/checkpoints.h"
#include "apps/train/optimizers.h"
#include "apps/train/progress.h"
#include "models/hub/parameters.h"

namespace muster::train {
namespace {

using Clock = std::chrono::steady_clock;

class Run {
 public:
  Run(Accelerator& accelerator, Task& task, Passes& passes, Checkpoints& checkpoints,
      const Dataset& dataset, std::optional<Dataset> held_out, const Arguments& arguments)
      : accelerator_(accelerator),
        task_(task),
        passes_(passes),
        parameters_(hub::parameters_of(task.model())),
        checkpoints_(checkpoints),
        arguments_(arguments),
        rows_(static_cast<std::int64_t>(dataset.rows)),
        held_out_(std::move(held_out)),
        loader_(training_loader(accelerator, dataset, arguments)),
        epoch_steps_(steps_of_an_epoch(accelerator, loader_, arguments)),
        steps_(arguments.steps.value_or(std::max<std::int64_t>(
            std::llround(arguments.epochs * static_cast<double>(epoch_steps_)), 1))),
        optimizers_(accelerator, task.model(), arguments, steps_) {
    require_batch_sizes(dataset.rows, /*reaches_end=*/steps_ >= epoch_steps_);
    if (held_out_) require_batch_sizes(held_out_->rows, /*reaches_end=*/true);
  }

  bool train() {
    // Each data-parallel rank drops out different elements.
    set_seed(arguments_.seed + 1, {.device_specific = true});
    resume();
    if (accelerator_.is_main_process()) {
      if (arguments_.is_elastic) take_from_earlier_writers(arguments_.metrics);
      progress_.emplace(step_, steps_, arguments_.metrics, task_.unit());
    }
    if (!arguments_.log_with.empty()) start_trackers();
    bool is_finished = true;
    const auto loop = [&] { is_finished = take_steps(); };
    arguments_.local_sgd_steps ? accelerator_.local_sgd(*arguments_.local_sgd_steps, loop) : loop();
    accelerator_.wait_for_save();
    if (!arguments_.log_with.empty()) accelerator_.end_training();
    progress_.reset();
    if (!is_finished || arguments_.output.empty()) return is_finished;
    if (const auto best = checkpoints_.return_to_best(static_cast<std::uint64_t>(step_))) {
      say(fmt::format("going back to step {}, which had the lowest held-out loss", *best));
    }
    return is_finished;
  }

 private:
  /// After the first, which is slow.
  static constexpr std::int64_t kProfiledSteps = 5;
  static constexpr std::chrono::minutes kBetweenSaves{5};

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
                                              .config = {{"model", arguments_.model_name},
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
      if (held_out_ && is_due(eval_every())) evaluate(*held_out_);
      is_preempted = saves && step_ < steps_ && accelerator_.preempted();
      const bool saves_now =
          saves && (is_preempted || is_due(arguments_.checkpoint_every) || is_overdue());
      if (saves_now || step_ == steps_) require_finite_weights();
      if (saves_now) save();
    }
    if (step_ < steps_) {
      say(fmt::format("stopping after step {}{}", step_,
                      arguments_.is_elastic ? "" : "; go on with --resume"));
    }
    return step_ == steps_;
  }

  std::int64_t eval_every() const {
    return arguments_.eval_every == 0 && !arguments_.steps ? epoch_steps_ : arguments_.eval_every;
  }

  bool is_due(std::int64_t every) const {
    return step_ == steps_ || (every > 0 && step_ % every == 0);
  }

  /// Collective. An elastic job that was given no interval saves by the clock.
  bool is_overdue() {
    return arguments_.is_elastic && arguments_.checkpoint_every == 0 &&
           accelerator_.broadcast(Clock::now() >= next_save_);
  }

  const TensorMap& next_batch() {
    if (batch_) ++*batch_;
    while (!batch_ || *batch_ == loader_.end()) batch_ = loader_.begin();
    return **batch_;
  }

  /// The last batch of a pass may be short, and must not end the run when it comes.
  void require_batch_sizes(std::size_t rows, bool reaches_end) const {
    for (const std::int64_t size :
         batch_sizes(accelerator_, arguments_, static_cast<std::int64_t>(rows), reaches_end)) {
      task_.require_batch_size(size);
    }
  }

  /// Over the ranks, with the sum of their `units`.
  std::pair<double, std::int64_t> mean_of(const torch::Tensor& sum, std::int64_t count,
                                          std::int64_t units = 0) {
    const torch::Tensor sums =
        accelerator_
            .reduce(torch::stack({sum, torch::full_like(sum, count), torch::full_like(sum, units)}))
            .cpu();
    // The ranks of a model-parallel group have the same rows.
    const int copies = accelerator_.num_processes() / accelerator_.data_parallel_group().size();
    return {sums[0].item<double>() / std::max(sums[1].item<double>(), 1.0),
            sums[2].item<std::int64_t>() / copies};
  }

  torch::Tensor zero() const {
    return torch::zeros({}, torch::device(accelerator_.device()).dtype(torch::kDouble));
  }

  std::int64_t rows_of_next_step() const {
    const std::int64_t left = rows_ - static_cast<std::int64_t>(loader_.state().examples);
    return std::min(rows_per_step(accelerator_, arguments_), left > 0 ? left : rows_);
  }

  StepResult take_step() {
    const auto start = Clock::now();
    StepResult result{.lr = optimizers_.rate()};
    torch::Tensor losses = zero();
    std::int64_t all_counted = 0;
    std::int64_t units = 0;
    const std::int64_t step_rows = rows_of_next_step();
    for (bool is_done = false; !is_done; is_done = accelerator_.sync_gradients()) {
      for (const auto& [batch, rows] : parts_of(next_batch(), loader_, accelerator_, arguments_)) {
        units += task_.units_in(batch, rows);
        const auto [loss, counted, is_sum] = passes_.add_gradients(batch, rows, step_rows);
        if (counted > 0) losses.add_(loss, counted);
        all_counted += counted;
      }
    }
    if (arguments_.max_grad_value > 0) {
      accelerator_.clip_grad_value_(parameters_, arguments_.max_grad_value);
    }
    if (arguments_.max_grad_norm > 0) {
      accelerator_.clip_grad_norm_(parameters_, arguments_.max_grad_norm);
    }
    optimizers_.step();

    std::tie(result.loss, result.units) = mean_of(losses, all_counted, units);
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
    const bool is_finite = optimizers_.are_weights_finite() && !hub::has_nan_buffer(task_.model());
    if (!std::ranges::all_of(accelerator_.gather_object(is_finite), std::identity())) {
      refuse_divergence("some weights are not finite");
    }
  }

  void report(const StepResult& result) {
    if (!std::isfinite(result.loss)) refuse_divergence(fmt::format("the loss is {}", result.loss));
    if (progress_) progress_->add(result);
    log({{"loss", result.loss}, {"lr", result.lr}, {"seconds", result.seconds}});
  }

  void evaluate(const Dataset& dataset) {
    const torch::NoGradGuard no_grad;
    const std::function<void()> switch_back = task_.eval();
    BatchLoss total{zero()};
    Loader loader = held_out_loader(accelerator_, dataset, arguments_);
    for (const TensorMap& share : loader) {
      for (const auto& [batch, rows] : parts_of(share, loader, accelerator_, arguments_)) {
        const BatchLoss sum = passes_.held_out_loss(batch, rows);
        total = {total.value + sum.value, total.count + sum.count};
      }
    }
    switch_back();
    const double loss = mean_of(total.value, total.count).first;
    say(fmt::format("step {}: held-out loss {:.6f}", step_, loss));
    log({{"eval_loss", loss}});
    if (checkpoints_.keep_if_best(static_cast<std::uint64_t>(step_), loss)) {
      say("saved as the best so far");
    }
  }

  void save() {
    constexpr int kWorkPerSave = 20;
    const auto start = Clock::now();
    checkpoints_.save(static_cast<std::uint64_t>(step_),
                      [this](const std::filesystem::path& path) { say("saved " + path.string()); });
    next_save_ = Clock::now() +
                 std::max<Clock::duration>(kBetweenSaves, kWorkPerSave * (Clock::now() - start));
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
  Task& task_;
  Passes& passes_;
  std::vector<at::Tensor> parameters_;
  Checkpoints& checkpoints_;
  const Arguments& arguments_;
  std::int64_t rows_;
  std::optional<Dataset> held_out_;

  Loader loader_;
  std::int64_t epoch_steps_;
  std::int64_t steps_;
  Optimizers optimizers_;
  std::int64_t step_ = 0;
  Clock::time_point next_save_ = Clock::now() + kBetweenSaves;
  std::optional<Loader::Iterator> batch_;
  /// On rank 0.
  std::optional<Progress> progress_;
};

}  // namespace

bool fit(Accelerator& accelerator, Task& task, Passes& passes, Dataset dataset,
         std::optional<Dataset> held_out, const Arguments& arguments) {
  Checkpoints checkpoints(accelerator, task, dataset, held_out, arguments);
  return Run(accelerator, task, passes, checkpoints, dataset, std::move(held_out), arguments)
      .train();
}

}  // namespace muster::train

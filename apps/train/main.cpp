// muster-train: the reference trainer, and an ordinary user of Muster's public interface.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <muster/muster.h>
#include <sys/resource.h>
#include <torch/utils.h>

#include <iostream>

#include "apps/common/mesh.h"
#include "apps/common/remedies.h"
#include "apps/train/arguments.h"
#include "apps/train/checkpoints.h"
#include "apps/train/file_task.h"
#include "apps/train/fit.h"
#include "apps/train/output.h"
#include "apps/train/plan.h"
#include "apps/train/progress.h"
#include "models/hub/model_files.h"
#include "models/hub/model_folder.h"
#include "models/hub/parameters.h"

namespace muster::train {
namespace {

std::string parallelism_text(const Accelerator& accelerator) {
  if (accelerator.distributed_type() == DistributedType::kSingle) return "one process";
  const auto ranks_text = [](int ranks) {
    return fmt::format("{} rank{}", ranks, ranks > 1 ? "s" : "");
  };
  std::vector<std::string> axes;
  for (const auto& [axis, words] : {std::pair("pp", "a pipeline"),
                                    {"cp", "context parallelism"},
                                    {"tp", "tensor parallelism"}}) {
    const int size = apps::ranks_along(accelerator, axis);
    if (size > 1) axes.push_back(fmt::format("{} on {}", words, ranks_text(size)));
  }
  const int ranks = accelerator.data_parallel_group().size();
  const char* strategy = accelerator.distributed_type() == DistributedType::kFsdp ? "FSDP" : "DDP";
  if (axes.empty()) return fmt::format("{} on {}", strategy, ranks_text(ranks));
  if (ranks > 1) axes.push_back(fmt::format("and {} over {} such groups", strategy, ranks));
  return fmt::to_string(fmt::join(axes, ", "));
}

std::string count_text(std::int64_t count) {
  return count < 100'000 ? std::to_string(count)
                         : fmt::format("{:.1f}M", static_cast<double>(count) / 1e6);
}

void print_summary(const Accelerator& accelerator, const Task& task, const Arguments& arguments) {
  std::int64_t count = 0;
  std::int64_t trained = 0;
  for (const torch::Tensor& parameter : hub::parameters_of(task.model())) {
    count += parameter.numel();
    if (parameter.requires_grad()) trained += parameter.numel();
  }
  const std::filesystem::path weights = task.source_of_weights();
  std::cout << fmt::format(
                   "{}, {} parameters{}, {}; {}, on the {}\n", task.title(), count_text(count),
                   trained < count ? fmt::format(" ({} trained)", count_text(trained)) : "",
                   weights.empty()
                       ? "new weights"
                       : "weights from " +
                             (weights == arguments.model ? arguments.model_name : weights.string()),
                   parallelism_text(accelerator), accelerator.device().is_cpu() ? "CPU" : "GPU")
            << std::flush;
}

void print_peak_memory(Accelerator& accelerator) {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  const torch::Tensor kib = accelerator.gather(torch::scalar_tensor(usage.ru_maxrss, torch::kLong));
  for (std::int64_t rank = 0; accelerator.is_main_process() && rank < kib.numel(); ++rank) {
    std::cout << fmt::format("rank {}: peak resident memory {} MiB\n", rank,
                             kib[rank].item<std::int64_t>() / 1024);
  }
}

std::unique_ptr<Task> make_task(Accelerator& accelerator, const Arguments& arguments) {
  const std::filesystem::path& model = arguments.model;
  if (std::error_code absent; std::filesystem::is_regular_file(model, absent) ||
                              model.extension() == ".pt2" || model.extension() == ".pt") {
    return std::make_unique<FileTask>(accelerator, arguments, model);
  }
  if (!arguments.weights.empty()) {
    throw Error("--weights is for a model file, and --model is a folder");
  }
  hub::refuse_adapter(model);
  return (hub::ModelFolder::foreign_type(model) ? make_exported_task : make_language_task)(
      accelerator, arguments);
}

void add_new_adapters(const Task& task, const Arguments& arguments) {
  torch::manual_seed(arguments.seed);
  add_lora(task.model(), {.rank = arguments.lora_rank.value(),
                          .alpha = arguments.lora_alpha,
                          .dropout = arguments.lora_dropout,
                          .targets = arguments.lora_targets,
                          .base_model = arguments.model_name,
                          .task_type = task.peft_task()});
}

/// Collective. Names on the hub become folders.
std::unique_ptr<Task> open_task(Accelerator& accelerator, apps::TextHelper& helper,
                                Arguments& arguments) {
  arguments.model = apps::locate_model(accelerator, helper, arguments.model,
                                       /*with_weights=*/arguments.plan_request.empty());
  arguments.adapter = apps::locate_model(accelerator, helper, arguments.adapter);
  std::unique_ptr<Task> task = make_task(accelerator, arguments);
  if (!arguments.adapter.empty()) load_lora(task->model(), arguments.adapter);
  if (arguments.lora_rank) add_new_adapters(*task, arguments);
  if (arguments.quantize) quantize(task->model(), {.type = *arguments.quantize});
  return task;
}

void plan(Arguments arguments) {
  Accelerator accelerator(World::alone({{"cpu", "true"}}));
  apps::TextHelper helper;
  const nlohmann::json answer =
      answer_plan_request(*open_task(accelerator, helper, arguments), arguments);
  std::cout << answer.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
}

/// Epochs and the schedule count steps, so those must keep their size when the ranks change.
void keep_first_global_batch(Accelerator& accelerator, Arguments& arguments) {
  const std::int64_t saved =
      accelerator.is_main_process() ? saved_global_batch(arguments.checkpoint_dir) : 0;
  const std::int64_t rows =
      accelerator.broadcast(saved > 0 ? saved : rows_per_step(accelerator, arguments));
  arguments.global_batch_size = rows;
  arguments.max_batch_size = arguments.batch_size;
  arguments.split_batches = false;
  accelerator.print("a step has ", rows,
                    " rows at any size, as at the first start; see --global-batch-size");
}

void adapt_to_launcher(Accelerator& accelerator, Arguments& arguments) {
  if (arguments.is_elastic && arguments.steps != 0 && arguments.checkpoint_dir.empty()) {
    accelerator.print(
        "without --checkpoint-dir, a lost machine costs all steps, and no new one is taken in");
  } else if (arguments.is_elastic && arguments.steps != 0) {
    arguments.resume = true;
    if (!arguments.global_batch_size) keep_first_global_batch(accelerator, arguments);
  }
  if (!arguments.max_batch_size) return;
  const std::int64_t at_once = *arguments.max_batch_size * accelerator.data_parallel_group().size();
  const auto parts = static_cast<int>(((arguments.global_batch_size.value() - 1) / at_once) + 1);
  accelerator.set_gradient_accumulation_steps(
      std::max(parts, accelerator.gradient_accumulation_steps()));
}

void train(Arguments arguments) {
  arguments.is_elastic =
      PartialState().launch_settings().at("num_machines").find(':') != std::string::npos;
  const bool has_global_batch =
      arguments.global_batch_size || (arguments.is_elastic && !arguments.checkpoint_dir.empty());
  // Each of the loader's batches is then a whole step.
  Accelerator accelerator({.sync_with_dataloader = !has_global_batch});
  adapt_to_launcher(accelerator, arguments);
  std::optional<apps::TextHelper> helper(std::in_place);
  const std::unique_ptr<Task> task = open_task(accelerator, *helper, arguments);
  std::optional<Dataset> dataset;
  std::optional<Dataset> held_out;
  if (arguments.steps != 0) {
    dataset = task->read_data(accelerator, *helper, arguments.data);
    if (!arguments.eval_data.empty()) {
      held_out = task->read_data(accelerator, *helper, arguments.eval_data);
    }
    if (arguments.eval_split > 0) {
      held_out = hold_out(*dataset, arguments.eval_split);
      accelerator.print(held_out->rows, " rows are held out, and ", dataset->rows, " trained on");
    }
  }
  helper.reset();
  if (accelerator.is_main_process()) require_writable_outputs(*task, arguments);
  if (!arguments.checkpoint_dir.empty()) require_fit_for_checkpoints(arguments);

  Passes passes(accelerator, *task);
  if (accelerator.is_main_process()) print_summary(accelerator, *task, arguments);
  if (passes.stages().size() > 1) {
    accelerator.print(fmt::format("the stages begin at {}", fmt::join(passes.stages(), ", ")));
  }

  if (dataset) {
    if (!fit(accelerator, *task, passes, std::move(*dataset), std::move(held_out), arguments)) {
      return;
    }
  } else if (accelerator.is_main_process()) {
    const Progress empty_metrics_file(0, 0, arguments.metrics);
  }
  if (!arguments.output.empty()) save_output(accelerator, *task, arguments);
  print_peak_memory(accelerator);
}

}  // namespace
}  // namespace muster::train

int main(int argc, char** argv) {
  return muster::apps::run_program([&] {
    if (const auto arguments = muster::train::parse_arguments({argv + 1, argv + argc})) {
      (arguments->plan_request.empty() ? muster::train::train : muster::train::plan)(*arguments);
    }
  });
}

// muster-train: the reference trainer, and an ordinary user of Muster's public interface.

#include <fmt/format.h>
#include <muster/muster.h>
#include <sys/resource.h>
#include <torch/utils.h>

#include <iostream>

#include "apps/common/outputs.h"
#include "apps/common/remedies.h"
#include "apps/train/arguments.h"
#include "apps/train/checkpoints.h"
#include "apps/train/fit.h"
#include "apps/train/progress.h"
#include "models/hub/parameters.h"

namespace muster::train {
namespace {

std::string parallelism_text(const Accelerator& accelerator) {
  if (accelerator.distributed_type() == DistributedType::kSingle) return "one process";
  const int ranks = accelerator.data_parallel_group().size();
  const int tp_size = accelerator.num_processes() / ranks;
  std::string sliced = fmt::format("tensor parallelism on {} ranks", tp_size);
  if (tp_size > 1 && ranks == 1) return sliced;
  const char* strategy = accelerator.distributed_type() == DistributedType::kFsdp ? "FSDP" : "DDP";
  if (tp_size > 1) return fmt::format("{}, and {} over {} such groups", sliced, strategy, ranks);
  return fmt::format("{} on {} rank{}", strategy, ranks, ranks > 1 ? "s" : "");
}

std::string count_text(std::int64_t count) {
  return count < 100'000 ? std::to_string(count)
                         : fmt::format("{:.1f}M", static_cast<double>(count) / 1e6);
}

void print_summary(const Accelerator& accelerator, const Task& task) {
  std::int64_t count = 0;
  for (const torch::Tensor& parameter : hub::parameters_of(task.model())) {
    count += parameter.numel();
  }
  const std::filesystem::path weights = task.source_of_weights();
  std::cout << fmt::format(
                   "{}, {} parameters, {}; {}, on the {}\n", task.title(), count_text(count),
                   weights.empty() ? "new weights" : "weights from " + weights.string(),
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

/// On rank 0, which writes them.
void require_writable_outputs(const Task& task, const Arguments& arguments) {
  const std::vector inputs = {arguments.model, arguments.weights, arguments.data,
                              arguments.eval_data};
  apps::require_not_an_input("--metrics", arguments.metrics, inputs);
  apps::require_not_an_input("--profile", arguments.profile, inputs);
  if (!arguments.output.empty()) {
    require_output_beside_checkpoints(arguments);
    task.require_replaceable_output();
    apps::require_writable("--output", arguments.output);
  }
  if (!arguments.log_with.empty()) {
    apps::require_writable("--logging-dir", arguments.logging_dir / kProjectName);
  }
  apps::require_writable_file("--metrics", arguments.metrics);
  apps::require_writable_file("--profile", arguments.profile);
  apps::require_different("--metrics and --profile", arguments.metrics, arguments.profile);
}

void train(const Arguments& arguments) {
  Accelerator accelerator;
  std::error_code absent;
  const bool is_file = std::filesystem::is_regular_file(arguments.model, absent) ||
                       arguments.model.extension() == ".pt2" ||
                       arguments.model.extension() == ".pt";
  const std::unique_ptr<Task> task =
      (is_file ? make_file_task : make_language_task)(accelerator, arguments);
  std::optional<Dataset> dataset;
  std::optional<Dataset> held_out;
  if (arguments.steps != 0) {
    dataset = task->read_data(arguments.data);
    if (!arguments.eval_data.empty()) held_out = task->read_data(arguments.eval_data);
  }
  if (accelerator.is_main_process()) require_writable_outputs(*task, arguments);
  if (!arguments.checkpoint_dir.empty()) require_fit_for_checkpoints(arguments);

  accelerator.prepare(task->model(), task->prepare_options());
  if (accelerator.is_main_process()) print_summary(accelerator, *task);

  if (dataset) {
    if (!fit(accelerator, *task, std::move(*dataset), std::move(held_out), arguments)) return;
  } else if (accelerator.is_main_process()) {
    const Progress empty_metrics_file(0, 0, arguments.metrics);
  }
  if (!arguments.output.empty()) {
    task->save(accelerator);
    if (accelerator.is_main_process()) {
      std::cout << "saved to " << arguments.output.string() << '\n';
    }
  }
  print_peak_memory(accelerator);
}

}  // namespace
}  // namespace muster::train

int main(int argc, char** argv) {
  return muster::apps::run_program([&] {
    if (const auto arguments = muster::train::parse_arguments({argv + 1, argv + argc})) {
      muster::train::train(*arguments);
    }
  });
}

// muster-train: the reference trainer, and an ordinary user of Muster's public interface.

#include <fmt/format.h>
#include <muster/muster.h>
#include <sys/resource.h>
#include <torch/utils.h>

#include <iostream>
#include <unordered_set>

#include "apps/common/outputs.h"
#include "apps/common/remedies.h"
#include "apps/train/arguments.h"
#include "apps/train/checkpoints.h"
#include "apps/train/fit.h"
#include "apps/train/progress.h"
#include "apps/train/token_dataset.h"
#include "models/hub/model_files.h"
#include "models/hub/model_folder.h"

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

void print_summary(const Accelerator& accelerator, const std::string& title,
                   const torch::nn::Module& model, const PrepareOptions& options) {
  std::unordered_set<const void*> seen;
  std::int64_t count = 0;
  for (const torch::Tensor& parameter : model.parameters()) {
    if (seen.insert(parameter.unsafeGetTensorImpl()).second) count += parameter.numel();
  }
  std::cout << fmt::format("{}, {:.1f}M parameters, {}; {}, on the {}\n", title,
                           static_cast<double>(count) / 1e6,
                           options.weights.empty() ? "new weights"
                                                   : "weights from " + options.weights.string(),
                           parallelism_text(accelerator),
                           accelerator.device().is_cpu() ? "CPU" : "GPU")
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
void require_writable_outputs(const Arguments& arguments) {
  const std::vector inputs = {arguments.model, arguments.data, arguments.eval_data};
  apps::require_not_an_input("--metrics", arguments.metrics, inputs);
  apps::require_not_an_input("--profile", arguments.profile, inputs);
  if (!arguments.output.empty()) {
    require_output_beside_checkpoints(arguments);
    hub::require_replaceable(arguments.model, arguments.output,
                             {arguments.data, arguments.eval_data});
    apps::require_writable("--output", arguments.output);
  }
  if (!arguments.log_with.empty()) {
    apps::require_writable("--logging-dir", arguments.logging_dir / kProjectName);
  }
  apps::require_writable_file("--metrics", arguments.metrics);
  apps::require_writable_file("--profile", arguments.profile);
  apps::require_different("--metrics and --profile", arguments.metrics, arguments.profile);
}

void save_output(Accelerator& accelerator, models::LanguageModel& model,
                 const hub::ModelFolder& folder, bool is_byte_level, const Arguments& arguments) {
  const c10::ScalarType dtype = arguments.output_dtype.value_or(folder.weights().dtype);
  accelerator.save_model(model, arguments.output, {.dtype = dtype});
  if (!accelerator.is_main_process()) return;
  const auto removed =
      folder.copy_to(arguments.output,
                     {.class_name = model.name(), .dtype = dtype, .is_byte_level = is_byte_level});
  for (const auto& file : removed) std::cout << "removed the outdated " << file.string() << '\n';
  std::cout << "saved to " << arguments.output.string() << '\n';
}

void train(const Arguments& arguments) {
  Accelerator accelerator;
  const hub::ModelFolder folder(accelerator, arguments.model);
  torch::manual_seed(arguments.seed);
  const auto model = std::dynamic_pointer_cast<models::LanguageModel>(
      folder.make_model({.dropout = arguments.dropout}));
  if (!model) {
    throw Error(fmt::format("{} holds a {}, but this program trains only GPT-2, Llama and T5",
                            arguments.model.string(), folder.title()));
  }
  std::optional<TokenDataset> dataset;
  std::optional<TokenDataset> held_out;
  if (arguments.steps != 0) {
    dataset.emplace(arguments.data, arguments.seq_len, folder, model->traits());
    if (!arguments.eval_data.empty()) {
      held_out.emplace(arguments.eval_data, arguments.seq_len, folder, model->traits());
    }
  }
  const bool is_byte_level = dataset ? dataset->is_bytes() : folder.is_byte_level();
  PrepareOptions options =
      folder.weights().exist ? folder.weight_options(arguments.load_mode) : PrepareOptions{};
  options.plan.head_width = model->traits().head_width;
  if (accelerator.is_main_process()) require_writable_outputs(arguments);
  if (!arguments.checkpoint_dir.empty()) require_fit_for_checkpoints(arguments);

  model->call_blocks_through(&maybe_checkpoint<models::Block, std::vector<torch::Tensor>>);
  accelerator.prepare(model, options);
  if (accelerator.is_main_process()) print_summary(accelerator, folder.title(), *model, options);

  if (dataset) {
    if (!fit(accelerator, *model, folder, std::move(*dataset), std::move(held_out), arguments)) {
      return;
    }
  } else if (accelerator.is_main_process()) {
    const Progress empty_metrics_file(0, 0, arguments.metrics);
  }
  if (!arguments.output.empty()) save_output(accelerator, *model, folder, is_byte_level, arguments);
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

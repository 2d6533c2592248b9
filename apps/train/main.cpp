// muster-train: the reference trainer, and an ordinary user of Muster's public interface.

#include <fmt/format.h>
#include <muster/muster.h>
#include <sys/resource.h>
#include <torch/utils.h>

#include <iostream>
#include <unordered_set>

#include "apps/hub/model_folder.h"
#include "apps/hub/outputs.h"
#include "apps/train/arguments.h"
#include "apps/train/fit.h"
#include "apps/train/progress.h"
#include "apps/train/token_dataset.h"

namespace muster::train {
namespace {

void print_summary(const Accelerator& accelerator, const std::string& title,
                   const torch::nn::Module& model, const PrepareOptions& options) {
  std::unordered_set<const void*> seen;
  std::int64_t count = 0;
  for (const torch::Tensor& parameter : model.parameters()) {
    if (seen.insert(parameter.unsafeGetTensorImpl()).second) count += parameter.numel();
  }
  const int ranks = accelerator.num_processes();
  const char* strategy = accelerator.distributed_type() == DistributedType::kFsdp ? "FSDP" : "DDP";
  const bool is_alone = accelerator.distributed_type() == DistributedType::kSingle;
  std::cout << fmt::format(
                   "{}, {:.1f}M parameters, {}; {}, on the {}\n", title,
                   static_cast<double>(count) / 1e6,
                   options.weights.empty() ? "new weights"
                                           : "weights from " + options.weights.string(),
                   is_alone ? "one process"
                            : fmt::format("{} on {} rank{}", strategy, ranks, ranks > 1 ? "s" : ""),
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

/// The first save would be refused too, but only after the steps before it.
void require_fit_for_checkpoints(const Arguments& arguments) {
  namespace fs = std::filesystem;
  const fs::path& folder = arguments.checkpoint_dir;
  const auto is_checkpoint = [](const fs::path& path) {
    std::error_code absent;
    return fs::exists(path / "muster-checkpoint.json", absent);
  };
  if (is_checkpoint(folder)) {
    throw Error(
        fmt::format("--checkpoint-dir {} is one checkpoint; give that to --resume-from, and the "
                    "folder above it to --checkpoint-dir",
                    folder.string()));
  }
  hub::require_writable("--checkpoint-dir", folder);
  if (arguments.resume || !arguments.resume_from.empty()) return;
  std::error_code absent;
  for (const fs::directory_entry& found : fs::directory_iterator(folder, absent)) {
    const fs::path& entry = found.path();
    if (!entry.filename().string().starts_with("checkpoint-") || !is_checkpoint(entry)) continue;
    throw Error(
        fmt::format("{} is from an earlier run; add --resume to go on with it, or give "
                    "--checkpoint-dir another folder",
                    entry.string()));
  }
}

void train(const Arguments& arguments) {
  Accelerator accelerator;
  const hub::ModelFolder folder(arguments.model);
  const std::vector inputs = {arguments.model, arguments.data, arguments.eval_data};
  hub::require_not_an_input("--metrics", arguments.metrics, inputs);
  hub::require_not_an_input("--profile", arguments.profile, inputs);
  torch::manual_seed(arguments.seed);
  const auto model = std::dynamic_pointer_cast<models::LanguageModel>(
      folder.make_model(accelerator, {.dropout = arguments.dropout}));
  if (!model) {
    throw Error(fmt::format("{} holds a {}, but this program trains only GPT-2, Llama and T5",
                            arguments.model.string(), folder.title()));
  }
  std::optional<TokenDataset> dataset;
  std::optional<TokenDataset> held_out;
  if (arguments.steps != 0) {
    const std::int64_t rows_per_step = arguments.batch_size *
                                       accelerator.gradient_accumulation_steps() *
                                       (arguments.split_batches ? 1 : accelerator.num_processes());
    dataset.emplace(arguments.data, arguments.seq_len, model->traits(),
                    static_cast<std::size_t>(rows_per_step));
    if (!arguments.eval_data.empty()) {
      held_out.emplace(arguments.eval_data, arguments.seq_len, model->traits(), 1);
    }
  }
  const PrepareOptions options = accelerator.broadcast(folder.has_weights())
                                     ? folder.weight_options(arguments.load_mode)
                                     : PrepareOptions{};
  if (accelerator.is_main_process() && !arguments.output.empty()) {
    hub::require_writable("--output", arguments.output);
  }
  if (!arguments.checkpoint_dir.empty()) require_fit_for_checkpoints(arguments);

  model->call_blocks_through(&maybe_checkpoint<models::Block, std::vector<torch::Tensor>>);
  accelerator.prepare(model, options);
  if (accelerator.is_main_process()) print_summary(accelerator, folder.title(), *model, options);

  if (dataset) {
    if (!fit(accelerator, *model, std::move(*dataset), std::move(held_out), arguments)) return;
  } else if (accelerator.is_main_process()) {
    const Progress empty_metrics_file(0, 0, arguments.metrics);
  }
  if (!arguments.output.empty()) {
    accelerator.save_model(model, arguments.output);
    if (accelerator.is_main_process()) {
      folder.copy_to(arguments.output, model->name());
      std::cout << "saved to " << arguments.output.string() << '\n';
    }
  }
  print_peak_memory(accelerator);
}

}  // namespace
}  // namespace muster::train

int main(int argc, char** argv) {
  return muster::run([&] {
    if (const auto arguments = muster::train::parse_arguments({argv + 1, argv + argc})) {
      muster::train::train(*arguments);
    }
  });
}

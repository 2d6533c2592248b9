// muster-train: the reference trainer, and an ordinary user of Muster's public interface.

#include <fmt/format.h>
#include <muster/muster.h>
#include <sys/resource.h>
#include <torch/utils.h>
#include <unistd.h>

#include <iostream>
#include <unordered_set>

#include "apps/models/gpt2.h"
#include "apps/train/arguments.h"
#include "apps/train/fit.h"
#include "apps/train/model_folder.h"
#include "apps/train/progress.h"
#include "apps/train/token_dataset.h"

namespace muster::train {
namespace {

PrepareOptions weight_options(const Arguments& arguments, const ModelFolder& folder) {
  if (!folder.has_weights()) return {};
  PrepareOptions options{.weights = arguments.model};
  if (arguments.load_mode == "rank0") options.load_mode = LoadMode::kRank0;
  if (arguments.load_mode == "sliced") options.load_mode = LoadMode::kSliced;
  // The published GPT-2 models were saved without their head, and with their attention masks.
  options.rename = [](const std::string& name) {
    return name.starts_with("transformer.") || name.starts_with("lm_head.") ? name
                                                                            : "transformer." + name;
  };
  options.ignore = {"*.attn.bias", "*.attn.masked_bias"};
  return options;
}

/// Finds out now, and not after the training, that nothing could be saved.
void require_writable(const char* flag, const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && ::access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) {
    throw Error(fmt::format("cannot write to {} {}: {}", flag, folder.string(), error.message()));
  }
}

void require_not_an_input(const Arguments& arguments, const char* flag,
                          const std::filesystem::path& output) {
  std::vector<std::filesystem::path> inputs = {arguments.data, arguments.eval_data,
                                               arguments.model / "config.json"};
  for (const auto& entry : std::filesystem::directory_iterator(arguments.model)) {
    const std::string name = entry.path().filename().string();
    if (name.find(".safetensors") != std::string::npos || name.find(".bin") != std::string::npos) {
      inputs.push_back(entry);
    }
  }
  for (const std::filesystem::path& input : inputs) {
    if (std::error_code absent; std::filesystem::equivalent(output, input, absent)) {
      throw Error(fmt::format("{} would overwrite {}; name another file", flag, input.string()));
    }
  }
}

void print_summary(const Accelerator& accelerator, const models::Gpt2& model,
                   const PrepareOptions& options) {
  std::unordered_set<const void*> seen;
  std::int64_t count = 0;
  for (const torch::Tensor& parameter : model->parameters()) {
    if (seen.insert(parameter.unsafeGetTensorImpl()).second) count += parameter.numel();
  }
  const int ranks = accelerator.num_processes();
  const char* strategy = accelerator.distributed_type() == DistributedType::kFsdp ? "FSDP" : "DDP";
  const bool is_alone = accelerator.distributed_type() == DistributedType::kSingle;
  std::cout << fmt::format(
                   "GPT-2, {:.1f}M parameters, {}; {}, on the {}\n",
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

void train(const Arguments& arguments) {
  Accelerator accelerator;
  const ModelFolder folder(arguments.model);
  require_not_an_input(arguments, "--metrics", arguments.metrics);
  require_not_an_input(arguments, "--profile", arguments.profile);
  models::Gpt2Config config = folder.config();
  if (arguments.dropout) {
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = *arguments.dropout;
  }
  std::optional<TokenDataset> dataset;
  std::optional<TokenDataset> held_out;
  if (arguments.steps != 0) {
    const std::int64_t rows_per_step = arguments.batch_size *
                                       accelerator.gradient_accumulation_steps() *
                                       (arguments.split_batches ? 1 : accelerator.num_processes());
    dataset.emplace(arguments.data, arguments.seq_len, config,
                    static_cast<std::size_t>(rows_per_step));
    if (!arguments.eval_data.empty())
      held_out.emplace(arguments.eval_data, arguments.seq_len, config, 1);
  }
  const PrepareOptions options = weight_options(arguments, folder);
  if (accelerator.is_main_process() && !arguments.output.empty()) {
    require_writable("--output", arguments.output);
  }
  if (!arguments.checkpoint_dir.empty())
    require_writable("--checkpoint-dir", arguments.checkpoint_dir);

  torch::manual_seed(arguments.seed);
  models::Gpt2 model = init_empty_weights([&] { return models::Gpt2(config); });
  model->call_blocks_through(&maybe_checkpoint<models::Block, torch::Tensor>);
  accelerator.prepare(model, options);
  if (accelerator.is_main_process()) print_summary(accelerator, model, options);

  if (dataset) {
    if (!fit(accelerator, model, std::move(*dataset), std::move(held_out), arguments)) return;
  } else if (accelerator.is_main_process()) {
    const Progress empty_metrics_file(0, 0, arguments.metrics);
  }
  if (!arguments.output.empty()) {
    accelerator.save_model(model, arguments.output);
    if (accelerator.is_main_process()) {
      folder.copy_to(arguments.output);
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

// muster-train: the reference trainer, and an ordinary user of Muster's public interface.

#include <fmt/format.h>
#include <muster/muster.h>
#include <sys/resource.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>
#include <unistd.h>

#include <chrono>
#include <iostream>
#include <unordered_set>

#include "apps/models/gpt2.h"
#include "apps/train/arguments.h"
#include "apps/train/model_folder.h"
#include "apps/train/progress.h"
#include "apps/train/token_dataset.h"

namespace muster::train {
namespace {

using Clock = std::chrono::steady_clock;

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

/// Finds out now, and not after the training, that the model could not be saved.
void require_writable(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && ::access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) {
    throw Error(fmt::format("cannot write to --output {}: {}", folder.string(), error.message()));
  }
}

void require_not_an_input(const Arguments& arguments) {
  std::vector<std::filesystem::path> inputs = {arguments.data, arguments.model / "config.json"};
  for (const auto& entry : std::filesystem::directory_iterator(arguments.model)) {
    if (entry.path().filename().string().find(".safetensors") != std::string::npos) {
      inputs.push_back(entry);
    }
  }
  for (const std::filesystem::path& input : inputs) {
    if (std::error_code absent; std::filesystem::equivalent(arguments.metrics, input, absent)) {
      throw Error(fmt::format("--metrics would overwrite {}; name another file", input.string()));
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

/// Returns the mean loss over the global batch.
double take_step(Accelerator& accelerator, models::Gpt2& model, Optimizer& optimizer,
                 const torch::data::Example<>& batch, double max_grad_norm) {
  // Ranks can have different numbers of labels, so each one's sum is weighed against the total.
  const torch::Tensor labels = batch.target.slice(1, 1).ne(models::kIgnoredLabel).sum();
  const double share =
      std::max(accelerator.reduce(labels).item<double>(), 1.0) / accelerator.num_processes();
  const torch::Tensor loss = models::next_token_loss_sum(model(batch.data), batch.target) / share;
  accelerator.backward(loss);
  if (max_grad_norm > 0) accelerator.clip_grad_norm_(model->parameters(), max_grad_norm);
  optimizer.step();
  optimizer.zero_grad();
  return accelerator.reduce(loss, Reduction::kMean).item<double>();
}

void fit(Accelerator& accelerator, models::Gpt2& model, TokenDataset dataset,
         const Arguments& arguments) {
  torch::optim::AdamW adamw(model->parameters(), arguments.lr);
  Optimizer optimizer = accelerator.prepare(adamw);
  auto loader = accelerator.prepare(std::move(dataset),
                                    {.batch_size = static_cast<std::size_t>(arguments.batch_size),
                                     .shuffle = arguments.shuffle,
                                     .seed = arguments.seed});
  const std::int64_t steps = arguments.steps.value_or(std::ssize(loader));
  std::optional<Progress> progress;
  if (accelerator.is_main_process()) progress.emplace(steps, arguments.metrics);
  // Each rank drops out different elements.
  torch::manual_seed(arguments.seed + 1 + static_cast<std::uint64_t>(accelerator.process_index()));

  auto batch = loader.begin();
  for (std::int64_t step = 1; step <= steps; ++step, ++batch) {
    const auto start = Clock::now();
    if (batch == loader.end()) batch = loader.begin();
    const double loss =
        take_step(accelerator, model, optimizer, *batch, arguments.max_grad_norm.value_or(0));
    if (!std::isfinite(loss)) {
      throw Error(fmt::format(
          "the loss is {} at step {}, so nothing was saved; try a lower --lr, or --max-grad-norm",
          loss, step));
    }
    if (!progress) continue;
    progress->add({.loss = loss,
                   .tokens = batch->data.numel() * accelerator.num_processes(),
                   .seconds = std::chrono::duration<double>(Clock::now() - start).count()});
  }
}

void train(const Arguments& arguments) {
  Accelerator accelerator;
  const ModelFolder folder(arguments.model);
  require_not_an_input(arguments);
  models::Gpt2Config config = folder.config();
  if (arguments.dropout) {
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = *arguments.dropout;
  }
  std::optional<TokenDataset> dataset;
  if (arguments.steps != 0) {
    dataset.emplace(arguments.data, arguments.seq_len, config,
                    static_cast<std::size_t>(arguments.batch_size * accelerator.num_processes()));
  }
  const PrepareOptions options = weight_options(arguments, folder);
  if (accelerator.is_main_process() && !arguments.output.empty()) {
    require_writable(arguments.output);
  }

  torch::manual_seed(arguments.seed);
  models::Gpt2 model = init_empty_weights([&] { return models::Gpt2(config); });
  accelerator.prepare(model, options);
  if (accelerator.is_main_process()) print_summary(accelerator, model, options);

  if (dataset) {
    fit(accelerator, model, std::move(*dataset), arguments);
  } else if (accelerator.is_main_process()) {
    const Progress empty_metrics_file(0, arguments.metrics);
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

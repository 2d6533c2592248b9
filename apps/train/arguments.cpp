#include "apps/train/arguments.h"

#include "apps/common/options.h"

namespace muster::train {
using apps::add_path;
using apps::between;

std::optional<Arguments> parse_arguments(const std::vector<std::string>& words) {
  constexpr double kLarge = 1e12;
  Arguments parsed;
  CLI::App app("Trains a model, alone or under muster launch.", "muster-train");
  app.option_defaults()->take_last();
  add_path(app, "--model", parsed.model,
           "A name on the Hugging Face hub, its folder, or a .pt2 or TorchScript file whose "
           "first result is its loss. With config.json alone, weights are drawn from --seed.")
      ->required();
  apps::add_weights(app, parsed.weights);
  add_path(app, "--data", parsed.data,
           "Text, JSON Lines, JSON, CSV or Parquet, with text, prompt and completion, or messages; "
           "or safetensors with input_ids [rows, length], or with a model file's arguments.");
  auto* epochs = app.add_option("--epochs", parsed.epochs, "Passes over the data.")
                     ->check(between(1e-9, 1e6))
                     ->capture_default_str();
  app.add_option("--steps", parsed.steps,
                 "Optimizer steps, in place of epochs. 0 only loads the weights.")
      ->excludes(epochs)
      ->check(between(0, kLarge));
  auto* batch_size =
      app.add_option("--batch-size", parsed.batch_size, "Rows per data-parallel rank and batch.")
          ->check(between(1, 1e9))
          ->capture_default_str();
  auto* global_batch_size =
      app.add_option("--global-batch-size", parsed.global_batch_size,
                     "In place of that: the rows of a step, at any rank count and accumulation.")
          ->check(between(1, 1e9))
          ->excludes(batch_size);
  app.add_option("--max-batch-size", parsed.max_batch_size,
                 "A rank whose share of those is larger accumulates it in parts.")
      ->check(between(1, 1e9))
      ->needs(global_batch_size);
  app.add_option("--seq-len", parsed.seq_len,
                 "The most tokens in a row of text; by default 1024 for plain text, 128 for bytes, "
                 "and else the model's limit.")
      ->check(between(2, kLarge));
  app.add_option("--optimizer", parsed.optimizer,
                 "sgd is plain. muon steps the blocks' matrices, and AdamW the rest.")
      ->check(CLI::IsMember({"adamw", "sgd", "muon"}))
      ->capture_default_str();
  app.add_option("--lr", parsed.lr, "The learning rate.")
      ->check(between(0, kLarge))
      ->capture_default_str();
  app.add_option(
         "--weight-decay", parsed.weight_decay,
         "For all but norms and biases. By default, all parameters get the optimizer's own.")
      ->check(between(0, kLarge));
  app.add_option("--max-grad-norm", parsed.max_grad_norm,
                 "Clip gradients to this norm. 0: do not clip.")
      ->check(between(0, kLarge));
  app.add_option("--max-grad-value", parsed.max_grad_value,
                 "Clip each element of the gradients to this. 0: do not clip.")
      ->check(between(0, kLarge));
  app.add_option("--lr-schedule", parsed.lr_schedule,
                 "How the rate falls after the warm-up, to 0 at the last step.")
      ->check(CLI::IsMember({"constant", "linear", "cosine"}))
      ->capture_default_str();
  app.add_option("--warmup-steps", parsed.warmup_steps,
                 "Raise the rate from 0 over this many steps.")
      ->check(between(0, kLarge));
  app.add_option("--local-sgd-steps", parsed.local_sgd_steps,
                 "Let replicas train apart, and average their weights this often.")
      ->check(between(1, 1e9));
  app.add_option("--dropout", parsed.dropout, "Use this in place of the model's dropout rates.")
      ->check(between(0, 1));
  app.add_flag("--keep-mode", parsed.keep_mode,
               "Leave a model file that was saved in evaluation mode so.");
  app.add_option("--loss-reduction", parsed.loss_reduction,
                 "What a model file's loss is over the rows; by default as its graph shows.")
      ->check(CLI::IsMember({"mean", "sum"}));
  app.add_option("--seed", parsed.seed, "For new weights, the order of the rows and dropout.")
      ->check(between(0, 1e19))
      ->capture_default_str();
  app.add_flag("--shuffle,!--no-shuffle", parsed.shuffle,
               "Shuffle the rows for each pass (the default).");
  apps::add_keep_noise(app, parsed.keep_noise);
  apps::add_load_mode(app, parsed.load_mode);
  add_path(app, "--metrics", parsed.metrics, "Write a line of JSON for each step to this file.");
  add_path(app, "--output", parsed.output,
           "Save the model to this folder, for Transformers to load.");
  apps::add_dtype(app, "--output-dtype", parsed.output_dtype,
                  "What its weights are stored as; by default as in --model.")
      ->needs("--output");

  app.option_defaults()->group("LoRA");
  auto* rank = app.add_option("--lora-rank", parsed.lora_rank,
                              "Train adapters of this rank, and save them for PEFT.")
                   ->check(between(1, 65536));
  app.add_option("--lora-alpha", parsed.lora_alpha,
                 "They are scaled by this over the rank; by default by 1.")
      ->check(between(1e-9, 1e9))
      ->needs(rank);
  app.add_option("--lora-dropout", parsed.lora_dropout, "On their input.")
      ->check(between(0, 0.99))
      ->needs(rank);
  app.add_option("--lora-targets", parsed.lora_targets,
                 "Layers by name, with commas between; by default all linear ones but the head.")
      ->delimiter(',')
      ->take_all()
      ->needs(rank);
  add_path(app, "--adapter", parsed.adapter, "Start from this PEFT folder's adapters instead.")
      ->excludes(rank);
  app.add_flag("--merge-lora", parsed.merge_lora,
               "Make --output the whole model, with the adapters merged in.");
  apps::add_quantize(app, parsed.quantize, "Store the frozen weights of linear layers so.");

  app.option_defaults()->group("Reading data");
  apps::add_data_flags(app, parsed.data_flags, {"text", "prompt", "completion", "messages"});
  app.add_flag("--split-batches", parsed.split_batches,
               "--batch-size counts the rows of all ranks together.")
      ->excludes(global_batch_size);
  app.add_flag("--dispatch-batches", parsed.dispatch_batches,
               "Rank 0 makes the batches, and sends them out.");
  app.add_option("--num-workers", parsed.num_workers, "Threads that make batches ahead.")
      ->check(between(0, 1024));

  app.option_defaults()->group("Watching a run");
  auto* eval_data = add_path(app, "--eval-data", parsed.eval_data,
                             "Print the loss on this file, of the same kinds as --data.");
  app.add_option("--eval-split", parsed.eval_split,
                 "Or on this share of --data, which is not trained on.")
      ->check(between(1e-9, 0.99))
      ->excludes(eval_data);
  app.add_option("--eval-every", parsed.eval_every,
                 "Do so every so many steps, and not after each epoch.")
      ->check(between(0, kLarge));
  auto* log_with = app.add_option("--log-with", parsed.log_with, "Trackers, with commas between.")
                       ->delimiter(',')
                       ->take_all()
                       ->check(CLI::IsMember({"jsonl", "tensorboard"}));
  add_path(app, "--logging-dir", parsed.logging_dir, "Where they write; by default runs/.")
      ->needs(log_with);
  add_path(
      app, "--profile", parsed.profile,
      "Write a Chrome trace of five steps to this file, and print where time and memory went.");

  app.option_defaults()->group("Checkpoints");
  auto* folder = add_path(app, "--checkpoint-dir", parsed.checkpoint_dir,
                          "Save a checkpoint here at the end, and on Ctrl-C, SIGTERM or SIGUSR1.");
  app.add_option("--checkpoint-every", parsed.checkpoint_every, "Save one every so many steps too.")
      ->check(between(0, kLarge))
      ->needs(folder);
  app.add_option("--keep-checkpoints", parsed.keep_checkpoints,
                 "Keep only the newest ones. 0: keep all.")
      ->check(between(0, kLarge))
      ->needs(folder);
  app.add_flag("--keep-best", parsed.keep_best,
               "Keep the one with the lowest held-out loss in its folder best/, and make that the "
               "--output.")
      ->needs(folder);
  app.add_flag("--async-save", parsed.async_save, "Train on while a checkpoint is written.")
      ->needs(folder);
  app.add_flag("--resume", parsed.resume, "Go on from the newest checkpoint, if there is one.")
      ->needs(folder);
  add_path(app, "--resume-from", parsed.resume_from,
           "Go on from this checkpoint, or the newest in this folder, unless --resume finds one.");
  app.add_flag("--allow-changes", parsed.allow_changes,
               "Resume although the data, the batches or the settings are not the checkpoint's.");
  app.add_option("--plan-request", parsed.plan_request)->group("");

  if (!apps::parse(app, words)) return std::nullopt;
  for (const CLI::Option* option : app.parse_order()) parsed.given.insert(option->get_name());
  parsed.model_name = parsed.model.string();
  for (const char* flag : {"--eval-every", "--keep-best"}) {
    if (parsed.given.contains(flag) && !parsed.evaluates()) {
      throw std::invalid_argument(fmt::format("{} requires --eval-data or --eval-split", flag));
    }
  }
  if (parsed.merge_lora && !parsed.has_adapters()) {
    throw std::invalid_argument("--merge-lora requires --lora-rank or --adapter");
  }
  if (parsed.quantize && !parsed.has_adapters()) {
    throw std::invalid_argument(
        "quantised weights are frozen, so --quantize requires --lora-rank or --adapter");
  }
  if (parsed.output_dtype && parsed.saves_adapters()) {
    throw std::invalid_argument(
        "adapters are saved in float32; leave out --output-dtype, or add --merge-lora");
  }
  if (parsed.data.empty() && parsed.steps != 0 && parsed.plan_request.empty()) {
    throw std::invalid_argument("--data is required, unless --steps is 0");
  }
  if (parsed.steps == 0 && (parsed.resume || !parsed.resume_from.empty() || parsed.evaluates())) {
    throw std::invalid_argument(
        "--steps 0 only loads and saves the model, so it does not go with --resume, --resume-from "
        "or --eval-data; for a checkpoint's weights, use muster merge-weights");
  }
  return parsed;
}

}  // namespace muster::train

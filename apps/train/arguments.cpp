#include "apps/train/arguments.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <stdexcept>

#include "apps/flags.h"

namespace muster::train {
namespace {

/// Unlike `CLI::Range`, it refuses "nan".
CLI::Validator between(double lowest, double highest) {
  const auto check = [=](const std::string& text) {
    char* end = nullptr;
    const double value = std::strtod(text.c_str(), &end);
    const bool fits = !text.empty() && *end == '\0' && value >= lowest && value <= highest;
    return fits ? "" : fmt::format("'{}' is not a number from {} to {}", text, lowest, highest);
  };
  return {check, ""};
}

}  // namespace

std::optional<Arguments> parse_arguments(const std::vector<std::string>& words) {
  constexpr double kLarge = 1e12;
  Arguments parsed;
  CLI::App app("Trains a GPT-2 model, alone or under muster launch.", "muster-train");
  app.option_defaults()->take_last();
  const auto add_path = [&](const char* flag, std::filesystem::path& path, const char* help) {
    return app
        .add_option_function<std::string>(
            flag, [&](const std::string& text) { path = text; }, help)
        ->type_name("PATH");
  };
  add_path("--model", parsed.model,
           "A Hugging Face model folder. With config.json alone, weights are drawn from --seed.")
      ->required();
  add_path("--data", parsed.data,
           "A safetensors file with input_ids [rows, length], or a text file, taken as bytes.");
  app.add_option("--steps", parsed.steps,
                 "Optimizer steps; by default one pass over the data. 0 only loads the weights.")
      ->check(between(0, kLarge));
  app.add_option("--batch-size", parsed.batch_size, "Rows per rank and step.")
      ->check(between(1, 1e9))
      ->capture_default_str();
  app.add_option(
         "--seq-len", parsed.seq_len,
         "Bytes per row of a text file; by default 128, or the model's limit if that is less.")
      ->check(between(2, kLarge));
  app.add_option("--lr", parsed.lr, "AdamW's learning rate.")
      ->check(between(0, kLarge))
      ->capture_default_str();
  app.add_option("--max-grad-norm", parsed.max_grad_norm,
                 "Clip gradients to this norm. 0: do not clip.")
      ->check(between(0, kLarge));
  app.add_option("--dropout", parsed.dropout, "Use this in place of the config's dropout rates.")
      ->check(between(0, 1));
  app.add_option("--seed", parsed.seed, "For new weights, the order of the rows and dropout.")
      ->check(between(0, 1e19))
      ->capture_default_str();
  app.add_flag("--shuffle,!--no-shuffle", parsed.shuffle,
               "Shuffle the rows for each pass (the default).");
  app.add_option("--load-mode", parsed.load_mode,
                 "rank0: only rank 0 opens the weights. sliced: each rank reads its part.")
      ->check(CLI::IsMember({"auto", "rank0", "sliced"}))
      ->capture_default_str();
  add_path("--metrics", parsed.metrics, "Write a line of JSON for each step to this file.");
  add_path("--output", parsed.output, "Save the model to this folder, for Transformers to load.");

  try {
    app.parse(apps::for_parser(words));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) {
      throw std::invalid_argument(fmt::format("{}; see --help", error.what()));
    }
    app.exit(error);
    return std::nullopt;
  }
  if (parsed.data.empty() && parsed.steps != 0) {
    throw std::invalid_argument("--data is required, unless --steps is 0");
  }
  return parsed;
}

}  // namespace muster::train

#include "apps/infer/arguments.h"

#include "apps/common/options.h"

namespace muster::infer {
namespace {

using apps::add_path;
using apps::between;

constexpr const char* kGenerationGroup =
    "Generation (by default as the folder's generation config says)";
constexpr const char* kTextGroup = "Text";

/// A flag for the generation config's key of the same name.
template <typename Number>
CLI::Option* add_key(CLI::App& app, Arguments& parsed, const std::string& key, double lowest,
                     double highest, const char* help) {
  const auto set = [&parsed, key](Number value) {
    parsed.generation[key] = static_cast<double>(value);
  };
  return app.add_option_function<Number>(detail::with_dashes("--" + key), set, help)
      ->check(between(lowest, highest));
}

/// A flag that may come several times, each with one text.
void add_texts(CLI::App& app, const char* flag, std::vector<std::string>& texts, const char* help) {
  app.add_option_function<std::string>(
         flag, [&texts](const std::string& text) { texts.push_back(text); }, help)
      ->trigger_on_parse();
}

void require_consistent(const CLI::App& app, const Arguments& parsed) {
  if (parsed.has_text() && !parsed.input.empty()) {
    throw std::invalid_argument("give --input or prompts, and not both");
  }
  if (!parsed.has_input() &&
      (!parsed.print_plan || !parsed.output.empty() || !parsed.metrics.empty())) {
    throw std::invalid_argument(
        "--prompt, --prompts or --input is required, unless --print-plan is given");
  }
  for (const CLI::Option* option : app.parse_order()) {
    const std::string& group = option->get_group();
    if (group == kGenerationGroup && !parsed.generates() && option->get_name() != "--seed") {
      throw std::invalid_argument(option->get_name() + " requires --max-new-tokens");
    }
    if (group == kTextGroup && !parsed.has_text()) {
      throw std::invalid_argument(option->get_name() + " requires --prompt or --prompts");
    }
  }
  const std::string kind = parsed.output.extension();
  if (parsed.has_text() && !parsed.output.empty() && kind != ".jsonl" && kind != ".safetensors") {
    throw std::invalid_argument(
        "with prompts, --output must end in .jsonl, or in .safetensors for the ids");
  }
  if (!parsed.has_text() && kind == ".jsonl") {
    throw std::invalid_argument("an --output in .jsonl requires --prompt or --prompts");
  }
}

void add_generation(CLI::App& app, Arguments& parsed) {
  app.option_defaults()->group(kGenerationGroup);
  add_key<int>(app, parsed, "max_new_tokens", 1, 1e9,
               "Generate up to so many tokens a row; for a prompt, by default 256.");
  add_key<int>(app, parsed, "max_length", 1, 1e9, "Or until a row has so many, with its prompt.");
  add_key<double>(app, parsed, "max_time", 1e-6, 1e9, "End a batch after so many seconds.");
  add_texts(app, "--stop", parsed.stop_strings,
            "End a row once it has this text. It may come several times.");
  app.add_flag_function(
      "--do-sample,!--no-do-sample", [&](std::int64_t sign) { parsed.do_sample = sign > 0; },
      "Draw each token, or take the likeliest. The next three flags imply drawing.");
  add_key<double>(app, parsed, "temperature", 1e-6, 1e6, "Divide the logits by this.");
  add_key<int>(app, parsed, "top_k", 0, 1e9, "Draw from so many of the likeliest. 0: from all.");
  add_key<double>(app, parsed, "top_p", 0, 1,
                  "Draw from the likeliest tokens that have this probability together.");
  add_key<double>(app, parsed, "repetition_penalty", 1e-6, 1e6,
                  "Above 1, tokens that a row has already are less likely.");
  add_key<int>(app, parsed, "no_repeat_ngram_size", 0, 1e9,
               "No run of so many tokens comes twice. 0: any may.");
  add_key<int>(app, parsed, "min_length", 0, 1e9,
               "No row ends before it has so many tokens, with its prompt.");
  add_key<int>(app, parsed, "min_new_tokens", 0, 1e9, "Or so many new ones.");
  add_key<int>(app, parsed, "num_beams", 1, 1024, "Above 1, search with so many beams.");
  add_key<double>(app, parsed, "length_penalty", -1e6, 1e6,
                  "A beam's score is divided by its length to this power.");
  app.add_option("--early-stopping", parsed.early_stopping,
                 "Whether a search ends as soon as it has enough finished beams.")
      ->expected(0, 1)
      ->default_str("true")
      ->check(CLI::IsMember({"true", "false", "never"}));
  app.add_option("--seed", parsed.seed, "For those draws.")
      ->check(between(0, 1e19))
      ->capture_default_str();
}

void add_placement(CLI::App& app, Arguments& parsed) {
  app.option_defaults()->group("Device maps");
  app.add_option("--device-map", parsed.device_map,
                 "auto, balanced, balanced_low_0, sequential, a device, disk, or a JSON file. "
                 "The flags below imply auto.");
  app.add_option("--max-memory", parsed.max_memory,
                 "Budgets for the weights, as in 0=10GiB,cpu=700MiB.")
      ->join(',');
  app.add_option_function<std::vector<std::string>>(
         "--no-split-classes",
         [&](const auto& names) { std::erase(parsed.no_split_classes.emplace(names), ""); },
         "Classes whose modules stay in one place; by default the repeated blocks.")
      ->delimiter(',')
      ->take_all();
  add_path(app, "--offload-folder", parsed.offload_folder,
           "A place for weights that have no safetensors file to be read from.");
  app.add_flag("--offload-buffers", parsed.offload_buffers, "Offload buffers with their modules.");
  app.add_flag("--no-pin-memory", parsed.no_pin_memory,
               "Do not pin the weights that rest on the CPU for a GPU.");
  app.add_option("--print-plan", parsed.print_plan,
                 "Print where the weights go. Without --input, that is all.")
      ->expected(0, 1)
      ->default_str("table")
      ->check(CLI::IsMember({"table", "json"}));
}

}  // namespace

std::optional<Arguments> parse_arguments(const std::vector<std::string>& words) {
  Arguments parsed;
  CLI::App app("Runs a model, alone with a device map or under muster launch.", "muster-infer");
  app.option_defaults()->take_last();
  add_path(app, "--model", parsed.model,
           "A name on the Hugging Face hub or its folder, with GPT-2, Llama, Mistral, Qwen, T5 or "
           "ResNet; or a .pt2 or TorchScript file.")
      ->required();
  apps::add_weights(app, parsed.weights);
  add_path(app, "--adapter", parsed.adapter, "A PEFT folder with LoRA adapters for it.");
  add_path(app, "--input", parsed.input,
           "A safetensors file with input_ids and attention_mask, or pixel_values; "
           "or with a model file's arguments.");
  add_path(app, "--output", parsed.output,
           "Write output (the logits, or the first result) or sequences to this safetensors file, "
           "or each prompt and its text to this .jsonl file.");
  add_path(app, "--metrics", parsed.metrics, "Write one line of JSON to this file.");
  app.add_option("--batch-size", parsed.batch_size,
                 "Rows that a rank runs at once; by default all, or 16 prompts.")
      ->check(between(1, 1e9));
  apps::add_dtype(app, "--dtype", parsed.dtype, "What a folder's model computes in.")
      ->default_str("float32");
  apps::add_quantize(app, parsed.quantize, "Store the weights of linear layers so, as they load.");
  apps::add_keep_noise(app, parsed.keep_noise);
  apps::add_load_mode(app, parsed.load_mode);
  app.option_defaults()->group(kTextGroup);
  add_texts(app, "--prompt", parsed.prompts, "A text to continue. It may come several times.");
  add_path(app, "--prompts", parsed.prompts_file,
           "A file of them: one on each line, or a table with prompt, text or messages.");
  apps::add_data_flags(app, parsed.data_flags, {"prompt", "messages"});
  add_generation(app, parsed);
  add_placement(app, parsed);

  if (!apps::parse(app, words)) return std::nullopt;
  require_consistent(app, parsed);
  if (!parsed.device_map &&
      (!parsed.max_memory.empty() || parsed.no_split_classes || !parsed.offload_folder.empty() ||
       parsed.offload_buffers || parsed.print_plan)) {
    parsed.device_map = "auto";
  }
  return parsed;
}

}  // namespace muster::infer

#include "apps/infer/task.h"

#include <fmt/format.h>
#include <muster/error.h>

#include <nlohmann/json.hpp>

#include "models/generation.h"
#include "models/hub/file_kinds.h"
#include "models/hub/input_check.h"
#include "models/resnet.h"

namespace muster::infer {
namespace {

using models::LanguageModel;
using models::Tokens;

hub::InputCheck check_for(const Arguments& arguments) {
  return hub::InputCheck("cannot run the model on " + arguments.input.string());
}

void refuse_generation(const Arguments& arguments, const std::string& title) {
  if (!arguments.max_new_tokens) return;
  throw Error(fmt::format("--max-new-tokens needs GPT-2, Llama or T5, but {} is {}",
                          arguments.model.string(), title));
}

/// `prefix` is empty, or "decoder_".
void put_tokens(TensorMap& inputs, const std::string& prefix, const Tokens& tokens) {
  inputs[prefix + "input_ids"] = tokens.ids;
  // Attention is faster with no mask.
  if (tokens.mask.defined() && !tokens.mask.all().item<bool>()) {
    inputs[prefix + "attention_mask"] = tokens.mask;
  }
}

Tokens tokens_in(const TensorMap& batch, const std::string& prefix) {
  const auto get = [&](const char* name) {
    const auto found = batch.find(prefix + name);
    return found == batch.end() ? at::Tensor() : found->second;
  };
  return {get("input_ids"), get("attention_mask")};
}

TensorMap load_token_file(const Arguments& arguments, const hub::InputCheck& check) {
  const hub::DataKind kind = hub::DataKind::of(arguments.input);
  if (kind.form != hub::DataKind::Form::kTensors) {
    check.refuse(hub::conversion_advice(kind, arguments.input, arguments.model, "--no-end "));
  }
  return load_tensors(arguments.input);
}

Tokens read_prompts(const TensorMap& file, const LanguageModel& model,
                    const hub::InputCheck& check) {
  const at::Tensor ids = check.whole_numbers(file, "input_ids");
  check.require_in_vocabulary("token id", ids, model.traits());
  return {ids, check.mask(file, "attention_mask", ids)};
}

/// What the decoder reads: ids of its own, or the labels, or else just its start token.
Tokens read_decoder_tokens(const TensorMap& file, std::int64_t rows, const LanguageModel& model,
                           const hub::InputCheck& check) {
  at::Tensor ids = at::full({rows, 1}, model.traits().decoder_start_token.value(), at::kLong);
  if (file.contains("decoder_input_ids")) {
    ids = check.whole_numbers(file, "decoder_input_ids", {rows});
  } else if (file.contains("labels")) {
    ids = models::decoder_ids_for(check.whole_numbers(file, "labels", {rows}), model.traits());
  }
  check.require_in_vocabulary("decoder's token id", ids, model.traits());
  return {ids, check.mask(file, "decoder_attention_mask", ids)};
}

Task logits_task(LanguageModel& model, const Arguments& arguments) {
  const hub::InputCheck check = check_for(arguments);
  const TensorMap file = load_token_file(arguments, check);
  const Tokens prompts = read_prompts(file, model, check);
  check.require_positions(prompts.ids.size(1), model.traits());
  Task task{.run = [&model](const TensorMap& batch, std::int64_t /*first_row*/) {
    return Result{model.logits(tokens_in(batch, ""), tokens_in(batch, "decoder_")).cpu()};
  }};
  put_tokens(task.inputs, "", prompts);
  std::vector<std::string> known = {"input_ids", "attention_mask", "labels"};
  if (model.traits().has_encoder()) {
    check.require_no_empty_row(prompts.mask);
    known.insert(known.end(), {"decoder_input_ids", "decoder_attention_mask"});
    put_tokens(task.inputs, "decoder_",
               read_decoder_tokens(file, prompts.ids.size(0), model, check));
  }
  check.require_only(file, known);
  return task;
}

void require_room(const Tokens& prompts, std::int64_t new_tokens, const models::TextTraits& model,
                  const hub::InputCheck& check) {
  const std::int64_t longest =
      prompts.mask.defined() ? prompts.mask.sum(1).max().item<std::int64_t>() : prompts.ids.size(1);
  check.require_positions(longest, model);
  if (!model.max_positions) return;
  // The last token is never read.
  const std::int64_t room = *model.max_positions - longest + 1;
  if (new_tokens <= room) return;
  check.refuse(fmt::format(
      "after a prompt of {} tokens, the model's {} positions (\"{}\" in its config) leave room for "
      "{} new ones, not {}; lower --max-new-tokens",
      longest, *model.max_positions, model.positions_key, room, new_tokens));
}

models::GenerationConfig generation_config_for(const LanguageModel& model,
                                               const hub::ModelFolder& folder,
                                               const Arguments& arguments) {
  const auto& given = arguments.generation;
  nlohmann::json overrides = given;
  nlohmann::json defaults = nlohmann::json::object();
  if (arguments.do_sample) {
    overrides["do_sample"] = *arguments.do_sample;
  } else if (given.contains("temperature") || given.contains("top_k") || given.contains("top_p")) {
    overrides["do_sample"] = true;
    defaults["top_k"] = 0;
  }
  return folder.generation_config(model.traits(), defaults, overrides);
}

Task generation_task(LanguageModel& model, const models::GenerationConfig& config,
                     const Arguments& arguments) {
  const hub::InputCheck check = check_for(arguments);
  const TensorMap file = load_token_file(arguments, check);
  if (!model.traits().has_encoder() && hub::holds_ended_texts(arguments.input)) {
    check.refuse(
        "its rows end in the end-of-text token, as texts for training do, so they cannot be "
        "continued; make prompts with scripts/tokens encode --no-end");
  }
  Tokens prompts = read_prompts(file, model, check);
  check.require_only(file, {"input_ids", "attention_mask", "labels"});
  if (!prompts.mask.defined()) prompts.mask = config.mask_for(prompts.ids);
  check.require_no_empty_row(prompts.mask);
  const models::GenerationOptions options{.max_new_tokens = arguments.max_new_tokens.value(),
                                          .seed = arguments.seed};
  require_room(prompts, options.max_new_tokens, model.traits(), check);
  const auto run = [&model, config, options](const TensorMap& batch, std::int64_t first_row) {
    models::GenerationOptions own = options;
    own.first_row = first_row;
    const models::Generated generated = models::generate(model, tokens_in(batch, ""), config, own);
    return Result{generated.sequences, generated.new_tokens};
  };
  Task task{.run = run, .output_name = "sequences", .pad_token = config.pad_token};
  put_tokens(task.inputs, "", prompts);
  return task;
}

Task image_task(models::ImageClassifier& model, const Arguments& arguments) {
  const hub::InputCheck check = check_for(arguments);
  const TensorMap file = load_tensors(arguments.input);
  const at::Tensor& pixels = check.find(file, "pixel_values");
  check.require_only(file, {"pixel_values", "labels"});
  if (pixels.dim() != 4 || pixels.size(1) != model.channels() || pixels.numel() == 0) {
    check.refuse(fmt::format("pixel_values has the shape {}, but must be [rows, {}, height, width]",
                             pixels.sizes().vec(), model.channels()));
  }
  if (!pixels.is_floating_point()) {
    check.refuse("pixel_values holds whole numbers; scale them as the image processor does");
  }
  return {.inputs = {{"pixel_values", pixels.to(arguments.dtype.value_or(at::kFloat))}},
          .run = [&model](const TensorMap& batch, std::int64_t /*first_row*/) {
            return Result{model.forward(batch.at("pixel_values")).cpu()};
          }};
}

}  // namespace

Task make_task(torch::nn::Module& model, const hub::ModelFolder& folder,
               const Arguments& arguments) {
  if (auto* language = dynamic_cast<LanguageModel*>(&model)) {
    if (!arguments.max_new_tokens) return logits_task(*language, arguments);
    return generation_task(*language, generation_config_for(*language, folder, arguments),
                           arguments);
  }
  refuse_generation(arguments, "a " + folder.title());
  return image_task(dynamic_cast<models::ImageClassifier&>(model), arguments);
}

Task make_task(hub::ModelFile& model, const Arguments& arguments) {
  refuse_generation(arguments, model.title());
  return {.inputs = model.find_inputs(load_tensors(arguments.input), check_for(arguments)),
          .run = [&model](const TensorMap& batch, std::int64_t /*first_row*/) {
            return Result{model.call(batch).value.cpu()};
          }};
}

}  // namespace muster::infer

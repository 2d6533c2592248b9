#include "apps/infer/task.h"

#include <fmt/format.h>
#include <muster/error.h>

#include "apps/infer/token_input.h"
#include "models/resnet.h"

namespace muster::infer {
namespace {

using models::LanguageModel;
using models::Tokens;

void refuse_generation(const Arguments& arguments, const std::string& title) {
  if (!arguments.generates()) return;
  throw Error(fmt::format("generating needs GPT-2, Llama, Mistral, Qwen or T5, but {} is {}",
                          arguments.model.string(), title));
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
    return logits_task(*language, arguments);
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

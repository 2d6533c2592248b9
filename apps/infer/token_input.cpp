#include "apps/infer/token_input.h"

#include <fmt/format.h>

#include "models/hub/file_kinds.h"

namespace muster::infer {

using models::LanguageModel;
using models::Tokens;

hub::InputCheck check_for(const Arguments& arguments) {
  return hub::InputCheck("cannot run the model on " +
                         (arguments.has_text() ? "its prompts" : arguments.input.string()));
}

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
    check.refuse(fmt::format(
        "it is {}, and no safetensors file of token ids; give texts to --prompts", kind.name));
  }
  return load_tensors(arguments.input);
}

Tokens read_prompts(const TensorMap& file, const LanguageModel& model,
                    const hub::InputCheck& check) {
  const at::Tensor ids = check.whole_numbers(file, "input_ids");
  check.require_in_vocabulary("token id", ids, model.traits());
  return {ids, check.mask(file, "attention_mask", ids)};
}

}  // namespace muster::infer

#pragma once

#include "apps/infer/arguments.h"
#include "models/hub/input_check.h"

// Token ids, from a file to a model.
namespace muster::infer {

hub::InputCheck check_for(const Arguments& arguments);

TensorMap load_token_file(const Arguments& arguments, const hub::InputCheck& check);
models::Tokens read_prompts(const TensorMap& file, const models::LanguageModel& model,
                            const hub::InputCheck& check);

/// `prefix` is empty, or "decoder_".
void put_tokens(TensorMap& inputs, const std::string& prefix, const models::Tokens& tokens);
models::Tokens tokens_in(const TensorMap& batch, const std::string& prefix);

}  // namespace muster::infer

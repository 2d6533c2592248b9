#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>

#include <muster/models/language_model.h>

namespace muster::models {

/// Transformers' `LlamaForCausalLM`, or Mistral, Qwen2 or Qwen3, as its config says. Throws
/// `std::invalid_argument`, naming the key, for what it cannot honour.
std::shared_ptr<LanguageModel> make_llama(const nlohmann::json& config);

}  // namespace muster::models

#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>

#include <muster/models/language_model.h>

namespace muster::models {

/// Transformers' `T5ForConditionalGeneration`, from its config. Throws `std::invalid_argument`,
/// naming the key, for what it cannot honour.
///
/// Transformers 5 calls every T5's head tied, Flan's too, so only `head` tells whether it is.
std::shared_ptr<LanguageModel> make_t5(const nlohmann::json& config, StoredHead head);

}  // namespace muster::models

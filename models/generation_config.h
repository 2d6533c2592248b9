#pragma once

#include <muster/models/generation.h>

#include <nlohmann/json_fwd.hpp>

namespace muster::models {

/// Throws `std::invalid_argument`, naming the key, for what generation cannot honour.
GenerationConfig read_generation_config(const nlohmann::json& json, const TextTraits& traits);

}  // namespace muster::models

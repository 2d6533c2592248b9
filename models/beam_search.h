#pragma once

#include "models/decoding.h"

namespace muster::models {

/// The new tokens of each row's best beam.
std::vector<TokenList> search_beams(Decoding& decoding, const GenerationConfig& config);

}  // namespace muster::models

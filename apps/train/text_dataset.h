#pragma once

#include <nlohmann/json_fwd.hpp>

#include "apps/train/dataset.h"

namespace muster::train {

/// The rows that the text helper has made. apps/text/muster_text/token_files.py has their format.
Dataset map_token_files(const nlohmann::json& made, bool has_encoder);

}  // namespace muster::train

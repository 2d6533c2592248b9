#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace muster::hub {

/// Relatives of a model often borrow its `model_type`, and their weights then load. Throws
/// `std::invalid_argument`, naming the key, if the config shows that it computes otherwise.
/// Its classes must have one of the patterns `class_stems` in their names, in any case.
void refuse_foreign_arithmetic(const nlohmann::json& config,
                               const std::vector<std::string>& class_stems);

}  // namespace muster::hub

#pragma once

#include <filesystem>
#include <tuple>

#include <muster/models/language_model.h>

namespace muster::hub {

/// What a folder's weights say about its model, where its config may be wrong.
struct StoredWeights {
  /// True also for weights that cannot be read, so that they give an error and not a fresh model.
  bool exist = false;
  models::StoredHead head = models::StoredHead::kNone;
  /// That of all matrices, or else float32.
  c10::ScalarType dtype = c10::kFloat;

  /// `embedding` is how the name of the token embedding ends. Empty: do not look at the head.
  static StoredWeights survey(const std::filesystem::path& folder, const std::string& embedding);
};

inline auto tie_members(StoredWeights& weights) {
  return std::tie(weights.exist, weights.head, weights.dtype);
}

}  // namespace muster::hub

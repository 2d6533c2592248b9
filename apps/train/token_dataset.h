#pragma once

#include <filesystem>
#include <optional>
#include <tuple>

#include "models/hub/input_check.h"
#include "models/hub/model_folder.h"

namespace muster::train {

struct TokenBatch {
  at::Tensor ids;
  /// Only an encoder needs one.
  std::optional<at::Tensor> mask;
  /// What the model is to predict in each place of its output.
  at::Tensor targets;
};

inline auto tie_members(TokenBatch& batch) {
  return std::tie(batch.ids, batch.mask, batch.targets);
}

/// Rows of token ids with their labels.
class TokenDataset {
 public:
  /// Checks the whole file against the model, so that a bad row cannot end a run halfway.
  TokenDataset(const std::filesystem::path& file, std::optional<std::int64_t> length,
               const hub::ModelFolder& folder, const models::TextTraits& model);

  TokenBatch get_batch(c10::ArrayRef<std::size_t> rows) const;
  std::optional<std::size_t> size() const { return rows_; }
  bool is_bytes() const { return ids_.scalar_type() == at::kByte; }
  /// The shape and a checksum of the rows, however the file stores them.
  std::string fingerprint() const;

  /// Adds rows from the start, until there is a multiple of that number.
  void repeat_to_multiple_of(std::size_t count) { rows_ = (rows_ + count - 1) / count * count; }

 private:
  void read_bytes(const std::filesystem::path& file, std::int64_t length,
                  const hub::InputCheck& check);
  void read_tensors(const std::filesystem::path& file, const hub::InputCheck& check);

  bool has_encoder_;
  at::Tensor ids_;
  at::Tensor mask_;
  at::Tensor labels_;
  std::size_t rows_;
};

}  // namespace muster::train

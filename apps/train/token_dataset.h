#pragma once

#include <filesystem>
#include <optional>
#include <tuple>

#include "apps/hub/input_check.h"
#include "apps/models/language_model.h"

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
               const models::TextTraits& model, std::size_t global_batch);

  TokenBatch get_batch(c10::ArrayRef<std::size_t> rows) const;
  /// Rounded up to whole global batches with rows from the start, so that the same rows make up
  /// each step at any rank count.
  std::optional<std::size_t> size() const { return padded_rows_; }

 private:
  void read_text(const std::filesystem::path& file, std::int64_t length,
                 const hub::InputCheck& check);
  void read_tensors(const std::filesystem::path& file, const hub::InputCheck& check);

  bool has_encoder_;
  at::Tensor ids_;
  at::Tensor mask_;
  at::Tensor labels_;
  std::size_t padded_rows_;
};

}  // namespace muster::train

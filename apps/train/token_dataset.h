#pragma once

#include <torch/data/example.h>

#include <filesystem>
#include <optional>

#include "apps/models/gpt2_config.h"

namespace muster::train {

/// Rows of token ids with their labels.
class TokenDataset {
 public:
  /// Checks the whole file against the model, so that a bad row cannot end a run halfway.
  TokenDataset(const std::filesystem::path& file, std::optional<std::int64_t> length,
               const models::Gpt2Config& config, std::size_t global_batch);

  torch::data::Example<> get_batch(c10::ArrayRef<std::size_t> rows) const;
  /// Rounded up to whole global batches with rows from the start, so that the same rows make up
  /// each step at any rank count.
  std::optional<std::size_t> size() const { return padded_rows_; }

 private:
  at::Tensor ids_;
  at::Tensor labels_;
  std::size_t padded_rows_;
};

}  // namespace muster::train

#pragma once

#include <filesystem>
#include <optional>

#include "models/hub/input_check.h"
#include "models/hub/model_folder.h"

namespace muster::train {

/// Rows of token ids with their labels.
class TokenDataset {
 public:
  /// Checks the whole file against the model, so that a bad row cannot end a run halfway.
  TokenDataset(const std::filesystem::path& file, std::optional<std::int64_t> length,
               const hub::ModelFolder& folder, const models::TextTraits& model);

  /// The `ids`, and the `targets` that the model is to predict in each place of its output. Only an
  /// encoder needs a `mask`.
  TensorMap select(const at::Tensor& rows) const;
  std::size_t size() const { return static_cast<std::size_t>(ids_.size(0)); }
  bool is_bytes() const { return ids_.scalar_type() == at::kByte; }
  /// The shape and a checksum of the rows, however the file stores them.
  std::string fingerprint() const;

 private:
  void read_bytes(const std::filesystem::path& file, std::int64_t length,
                  const hub::InputCheck& check);
  void read_tensors(const std::filesystem::path& file, const hub::InputCheck& check);

  bool has_encoder_;
  at::Tensor ids_;
  at::Tensor mask_;
  at::Tensor labels_;
};

}  // namespace muster::train

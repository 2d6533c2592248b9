#pragma once

#include <ATen/core/Tensor.h>

#include <deque>

#include "core/io/safetensors.h"

namespace muster::core {

/// Writes safetensors files from a stream of pieces. Until `publish`, existing files are untouched.
class CheckpointWriter {
 public:
  /// One file.
  CheckpointWriter(const std::filesystem::path& file, std::vector<TensorSpec> tensors);
  /// A folder in Transformers' layout: one file, or shards and an index.
  CheckpointWriter(const std::filesystem::path& folder, std::vector<TensorSpec> tensors,
                   std::uint64_t max_shard_bytes);

  /// The order in which to give tensors: widest type first, which keeps each one aligned.
  static bool comes_before(at::ScalarType first, at::ScalarType second);

  /// Appends the next elements, of one tensor, converted to the type that was announced for it.
  void append(const at::Tensor& piece);
  /// Gives the files their names, and removes those of the model that they replace.
  void publish();

 private:
  void add_file(const std::filesystem::path& path, std::size_t first, std::size_t end);
  /// Removes the files with a checkpoint's name and that pattern after it, but for this one's.
  void remove_others(const std::string& suffix) const;

  /// Empty when writing one named file.
  std::filesystem::path folder_;
  std::vector<TensorSpec> tensors_;
  std::deque<OutputFile> files_;
  std::vector<std::string> file_names_;
  /// By tensor.
  std::vector<std::size_t> file_of_;
  std::size_t current_ = 0;
  std::int64_t written_ = 0;
};

}  // namespace muster::core

#pragma once

#include <ATen/core/Tensor.h>

#include "core/io/safetensors.h"

namespace muster::core {

/// Tensors in one file, or in several with an index. A file is safetensors, or from `torch.save`.
struct Checkpoint {
  std::filesystem::path path;
  std::vector<StoredTensor> tensors;
  /// By file, for the files that have any.
  std::vector<std::pair<std::shared_ptr<const InputFile>, std::vector<Checksum>>> checksums{};

  /// Takes a file, an index, or a folder with either. Reads and checks every header.
  static Checkpoint open(const std::filesystem::path& path);

  /// Covers the layout and a sample of each tensor. With the files' times, copies differ too.
  std::string fingerprint(bool with_times) const;

  /// Reads all that has a checksum, and throws unless it is as it was saved. Readers of the very
  /// same files can each take one of several parts.
  void verify(std::size_t part = 0, std::size_t parts = 1) const;
  /// That of the files which `verify` reads. Copies differ in it.
  std::size_t identity() const;
};

/// Fills the flat, contiguous `out` with the elements from `first` on, converted to its type.
void read_elements(const StoredTensor& stored, std::int64_t first, const at::Tensor& out);

/// Weights move in pieces of about this size.
inline constexpr std::int64_t kPieceBytes = std::int64_t{4} << 20;

/// Calls `visit(first, count)` for consecutive pieces of `total` elements.
template <typename Visit>
void for_each_piece(std::int64_t total, at::ScalarType dtype, const Visit& visit) {
  const std::int64_t piece = kPieceBytes / static_cast<std::int64_t>(c10::elementSize(dtype));
  for (std::int64_t first = 0; first < total; first += piece) {
    visit(first, std::min(piece, total - first));
  }
}

}  // namespace muster::core

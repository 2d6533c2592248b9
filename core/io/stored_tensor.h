#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/io/checksum.h"

namespace muster::core {

/// For one file of any format. Real ones have a few thousand.
inline constexpr std::size_t kMaxTensors = 200'000;
inline constexpr std::size_t kMaxDimensions = 64;

struct TensorSpec {
  std::string name;
  c10::ScalarType dtype{};
  std::vector<std::int64_t> shape;

  std::int64_t count() const;
  std::uint64_t bytes() const;
  /// Whether the shape is too large to count, which a reader must ask before it uses the two above.
  bool overflows() const;
};

/// Where a tensor lies in a file of any format.
struct StoredTensor {
  TensorSpec spec;
  std::shared_ptr<const InputFile> file;
  /// Of the first element, in bytes.
  std::uint64_t offset = 0;
  /// In elements. Empty if the tensor is contiguous.
  std::vector<std::int64_t> strides{};

  /// Fills `out` with the elements from `first` on, in row-major order and in the stored type.
  void read(std::int64_t first, std::span<std::byte> out) const;
};

/// One file of any format, as far as its headers tell.
struct WeightFile {
  std::shared_ptr<const InputFile> file;
  std::vector<StoredTensor> tensors;
  std::vector<Checksum> checksums{};
};

}  // namespace muster::core

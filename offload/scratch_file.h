#pragma once

#include <filesystem>
#include <vector>

#include "offload/source.h"

namespace muster::offload {

/// A file for weights that have no other. It loses its name at once, so it cannot go stale, no
/// other process can meet it, and it vanishes with its model however that ends.
class ScratchFile {
 public:
  explicit ScratchFile(const std::filesystem::path& folder);

  /// Writes the values as `spec` has them.
  void append(core::TensorSpec spec, const Source& values);
  /// Where they are, in the order of writing.
  std::vector<core::StoredTensor> finish() &&;

 private:
  std::filesystem::path folder_;
  Descriptor file_;
  std::uint64_t size_ = 0;
  std::vector<core::StoredTensor> tensors_;
};

}  // namespace muster::offload

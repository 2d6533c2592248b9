#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/weights/file.h"

// The safetensors format: the length of a JSON header in 8 bytes, the header, then the tensors.
namespace muster::core {

inline constexpr const char* kSingleFileName = "model.safetensors";
inline constexpr const char* kIndexFileName = "model.safetensors.index.json";
/// The format's own limit on a header, which we apply to an index too.
inline constexpr std::uint64_t kLargestJsonBytes = 100'000'000;

struct TensorSpec {
  std::string name;
  c10::ScalarType dtype{};
  std::vector<std::int64_t> shape;

  std::int64_t count() const;
  std::uint64_t bytes() const;
};

struct StoredTensor {
  TensorSpec spec;
  std::shared_ptr<const InputFile> file;
  std::uint64_t offset = 0;
};

/// Checks the whole header against the file's size, and reads no tensor data.
std::vector<StoredTensor> read_header(const std::shared_ptr<const InputFile>& file);

/// All that comes before the data of these tensors, stored in this order.
std::string make_header(const std::vector<TensorSpec>& tensors);

/// Throws if the file is something that people get by mistake in place of a download.
void refuse_stand_ins(const InputFile& file);

}  // namespace muster::core

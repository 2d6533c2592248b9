#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/json_limits.h"
#include "core/io/stored_tensor.h"

// The safetensors format: the length of a JSON header in 8 bytes, the header, then the tensors.
namespace muster::core {

inline constexpr const char* kSingleFileName = "model.safetensors";
inline constexpr const char* kIndexFileName = "model.safetensors.index.json";
/// What precedes the JSON in a header.
inline constexpr std::uint64_t kLengthBytes = 8;
/// The format's own limit on a header, which we apply to an index too.
inline constexpr std::uint64_t kLargestJsonBytes = 100'000'000;
inline constexpr JsonLimits kWeightsJsonLimits = {.values = 2'500'000};

bool starts_like_safetensors(const InputFile& file);

/// Checks the whole header against the file's size, and reads no tensor data.
std::vector<StoredTensor> read_header(const std::shared_ptr<const InputFile>& file);

/// All that comes before the data of these tensors, stored in this order.
std::string make_header(const std::vector<TensorSpec>& tensors);

}  // namespace muster::core

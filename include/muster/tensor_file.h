#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace muster {

/// Tensors by name.
using TensorMap = std::map<std::string, at::Tensor>;

/// Reads all tensors of a safetensors file, a dict saved by Python's `torch.save`, an index of
/// shards, or a folder with one of these. Each is contiguous, on the CPU, and has its own memory.
TensorMap load_tensors(const std::filesystem::path& path);

/// The names that `load_tensors` would give. It reads no values.
std::vector<std::string> list_tensors(const std::filesystem::path& path);

/// A tensor of a file, without its values.
struct TensorInfo {
  /// As `load_tensors` gives it.
  std::string name;
  /// As it is stored.
  c10::ScalarType dtype{};
  /// Its sizes.
  std::vector<std::int64_t> shape;
};

/// The same with types and shapes, in the order of the files.
std::vector<TensorInfo> describe_tensors(const std::filesystem::path& path);

/// Writes one safetensors file. An existing one is replaced only once the new one is whole.
void save_tensors(const TensorMap& tensors, const std::filesystem::path& file);

}  // namespace muster

#include <ATen/ops/empty.h>
#include <muster/tensor_file.h>

#include <algorithm>

#include "base/fail.h"
#include "core/io/checkpoint.h"
#include "core/io/writer.h"

namespace muster {

TensorMap load_tensors(const std::filesystem::path& path) {
  TensorMap tensors;
  const core::Checkpoint checkpoint = core::Checkpoint::open(path);
  checkpoint.verify();
  for (const core::StoredTensor& stored : checkpoint.tensors) {
    const at::Tensor tensor = at::empty(stored.spec.shape, stored.spec.dtype);
    core::read_elements(stored, 0, tensor.view(-1));
    tensors.emplace(stored.spec.name, tensor);
  }
  return tensors;
}

std::vector<TensorInfo> describe_tensors(const std::filesystem::path& path) {
  std::vector<TensorInfo> tensors;
  for (const core::StoredTensor& stored : core::Checkpoint::open(path).tensors) {
    tensors.push_back({stored.spec.name, stored.spec.dtype, stored.spec.shape});
  }
  return tensors;
}

std::vector<std::string> list_tensors(const std::filesystem::path& path) {
  std::vector<std::string> names;
  for (TensorInfo& tensor : describe_tensors(path)) names.push_back(std::move(tensor.name));
  std::ranges::sort(names);
  return names;
}

void save_tensors(const TensorMap& tensors, const std::filesystem::path& file) {
  std::vector<core::TensorSpec> specs;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) fail("cannot save '{}': the tensor is undefined", name);
    specs.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
  std::ranges::stable_sort(specs, core::CheckpointWriter::comes_before, &core::TensorSpec::dtype);
  core::CheckpointWriter writer(file, specs);
  for (const core::TensorSpec& spec : specs) writer.append(tensors.at(spec.name).detach());
  writer.publish();
}

}  // namespace muster

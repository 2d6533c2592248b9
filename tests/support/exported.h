#pragma once

#include <caffe2/serialize/inline_container.h>
#include <muster/tensor_file.h>

#include "tests/support/source_tree.h"

// The files that tests/fixtures/exported/make.py has written.
namespace muster::test {

inline std::string exported_file(const std::string& name) {
  return source_file("tests/fixtures/exported/" + name + ".pt2");
}

/// One group of what eager PyTorch has computed with that model.
inline TensorMap eager_results(const std::string& model, const std::string& group) {
  TensorMap found;
  for (const auto& [name, tensor] :
       load_tensors(source_file("tests/fixtures/exported/" + model + ".safetensors"))) {
    if (name.starts_with(group + "/")) found[name.substr(group.size() + 1)] = tensor;
  }
  return found;
}

inline std::string entry_of(const std::string& file, const std::string& entry) {
  const auto [memory, size] = caffe2::serialize::PyTorchStreamReader(file).getRecord(entry);
  return {static_cast<const char*>(memory.get()), size};
}

/// Copies a zip file, with other bytes in that entry and the right checksum for them.
inline void copy_with_entry(const std::string& from, const std::string& to,
                            const std::string& entry, const std::string& bytes) {
  std::filesystem::remove(to);
  caffe2::serialize::PyTorchStreamReader reader(from);
  caffe2::serialize::PyTorchStreamWriter writer(to);
  for (const std::string& name : reader.getAllRecords()) {
    if (name.starts_with(".data/") || name == "byteorder") continue;  // The writer adds its own.
    const auto [memory, size] = reader.getRecord(name);
    name == entry ? writer.writeRecord(name, bytes.data(), bytes.size())
                  : writer.writeRecord(name, memory.get(), size);
  }
}

}  // namespace muster::test

#pragma once

#include <optional>

#include "core/io/stored_tensor.h"
#include "core/tensor/storage.h"

namespace muster::offload {

/// A storage that `load_torchscript` has left in its file. Its first use makes it an ordinary one.
class Archived final : public core::Provider {
 public:
  /// Null for any other tensor.
  static std::shared_ptr<Archived> of(const at::Tensor& tensor);

  Archived(std::shared_ptr<const InputFile> file, std::uint64_t offset)
      : file_(std::move(file)), offset_(offset) {}

  /// Where a tensor on this storage lies in the file.
  core::StoredTensor locate(const std::string& name, const at::Tensor& tensor) const;
  void acquire(const at::Tensor& tensor) override;

 private:
  std::shared_ptr<const InputFile> file_;
  std::uint64_t offset_;
};

}  // namespace muster::offload

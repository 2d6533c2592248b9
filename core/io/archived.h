#pragma once

#include <mutex>
#include <optional>

#include "core/io/stored_tensor.h"
#include "core/tensor/init/pending.h"

namespace muster::core {

/// A storage that has been left in its model's file. Its first use makes it an ordinary one.
class Archived final : public Pending {
 public:
  /// Null for any other tensor.
  static std::shared_ptr<Archived> of(const at::Tensor& tensor);
  /// Makes the storage hollow, with that provider.
  static void leave_pending(const c10::Storage& storage, std::shared_ptr<Pending> provider);

  /// The checksum is verified before the first byte is used.
  Archived(std::shared_ptr<const InputFile> file, std::uint64_t offset,
           std::optional<Checksum> checksum = {})
      : file_(std::move(file)), offset_(offset), checksum_(std::move(checksum)) {}

  /// Where a tensor on this storage lies in the file.
  StoredTensor locate(const std::string& name, const at::Tensor& tensor) const;

  at::Tensor converted(const at::Tensor& tensor, at::ScalarType dtype) const override;
  at::Tensor values(const at::Tensor& tensor) const override;
  void materialise(const at::Tensor& tensor) override;
  void acquire(const at::Tensor& tensor) override { materialise(tensor); }

 private:
  void verify() const;
  c10::Storage read_storage(const at::Tensor& tensor) const;

  std::shared_ptr<const InputFile> file_;
  std::uint64_t offset_;
  std::optional<Checksum> checksum_;
  mutable std::once_flag verification_;
  /// Set if the storage has another type than the file: that of the file, and its own.
  std::optional<std::pair<at::ScalarType, at::ScalarType>> conversion_;
};

/// Throws if the file was written to since it was opened.
void require_unchanged(const InputFile& file);

}  // namespace muster::core

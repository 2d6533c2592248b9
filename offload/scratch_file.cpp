#include "offload/scratch_file.h"

#include <ATen/ops/empty.h>
#include <fcntl.h>

#include "base/fail.h"
#include "core/io/checkpoint.h"

namespace muster::offload {
namespace {

[[noreturn]] void fail_offloading(const std::filesystem::path& folder) {
  fail("cannot write to the offload folder {}: {}", folder.string(), errno_text());
}

}  // namespace

ScratchFile::ScratchFile(const std::filesystem::path& folder) : folder_(folder) {
  make_folders(folder);
  file_ = open_nameless_file(folder);
  if (!file_) fail_offloading(folder);
}

void ScratchFile::append(core::TensorSpec spec, const Source& values) {
  constexpr std::uint64_t kAlignment = 64;
  const std::uint64_t offset = size_ = (size_ + kAlignment - 1) / kAlignment * kAlignment;
  if (::lseek(file_.get(), static_cast<off_t>(offset), SEEK_SET) < 0) fail_offloading(folder_);
  core::for_each_piece(spec.count(), spec.dtype, [&](std::int64_t first, std::int64_t count) {
    const at::Tensor piece = at::empty({count}, spec.dtype);
    values.read(first, piece);
    const std::span bytes(static_cast<const std::byte*>(piece.const_data_ptr()), piece.nbytes());
    if (!file_.write_all(bytes)) fail_offloading(folder_);
    size_ += bytes.size();
  });
  tensors_.push_back({.spec = std::move(spec), .offset = offset});
}

std::vector<core::StoredTensor> ScratchFile::finish() && {
  // Some file systems report a full disk, and settle the file's time, only now.
  if (::fdatasync(file_.get()) != 0) fail_offloading(folder_);
  const auto file = std::make_shared<const InputFile>(folder_, std::move(file_));
  for (core::StoredTensor& tensor : tensors_) tensor.file = file;
  return std::move(tensors_);
}

}  // namespace muster::offload

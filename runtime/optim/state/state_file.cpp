#include "runtime/optim/state/state_file.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/fail.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"

namespace muster::detail {
namespace {

/// Tensors lie in the order of their first step, so what follows one is needed next.
constexpr off_t kFetchAheadBytes = off_t{64} << 20;
/// The system may fetch no more than this for one hint.
constexpr off_t kHintBytes = off_t{128} << 10;

/// Calls `pread` or `pwrite` until all is done.
template <typename Call>
bool transfer_all(Call call, int file, const at::Tensor& values, off_t offset) {
  std::span bytes(static_cast<std::byte*>(values.data_ptr()), values.nbytes());
  while (!bytes.empty()) {
    errno = EIO;  // For the end of the file.
    const ssize_t count = call(file, bytes.data(), bytes.size(), offset);
    if (count <= 0 && errno != EINTR) return false;
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
    offset += std::max<ssize_t>(count, 0);
  }
  return true;
}

}  // namespace

struct StateFile::Slot {
  std::shared_ptr<StateFile> file;
  std::size_t offset;
  std::size_t bytes;
  void* mapping;

  off_t offset_of(const at::Tensor& part) const {
    return static_cast<off_t>(offset + (part.storage_offset() * part.itemsize()));
  }
};

StateFile::StateFile(std::filesystem::path folder)
    : folder_(std::move(folder)), heap_(0, std::numeric_limits<off_t>::max(), page_bytes()) {
  make_folders(folder_);
  file_ = open_nameless_file(folder_);
  if (file_) return;
  fail("cannot keep the optimizer's state in {}: {}; give another --optimizer-state-dir",
       folder_.string(), errno_text());
}

void StateFile::reserve(std::size_t bytes) {
  if (bytes <= size_) return;
  // Going past `ulimit -f` would end the process.
  rlimit limit{};
  const int error = ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes
                        ? EFBIG
                        : ::posix_fallocate(file_.get(), static_cast<off_t>(size_),
                                            static_cast<off_t>(bytes - size_));
  if (error == 0) {
    size_ = bytes;
    return;
  }
  // It may have taken all that was left.
  std::ignore = ::ftruncate(file_.get(), static_cast<off_t>(size_));
  fail(
      "the optimizer's state needs {} in {} for this rank: {}. The weights are as they were; make "
      "room, or give another --optimizer-state-dir",
      size_text(bytes), folder_.string(), errno_text(error));
}

at::Tensor StateFile::allocate(at::IntArrayRef sizes, at::ScalarType dtype) {
  const std::size_t bytes = whole_pages(c10::multiply_integers(sizes) * c10::elementSize(dtype));
  const std::size_t offset = heap_.take(bytes).value();
  std::unique_ptr<Slot, c10::DeleterFnPtr> slot(
      new Slot{shared_from_this(), offset, bytes, MAP_FAILED}, &free_slot);
  reserve(offset + bytes);
  slot->mapping = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(),
                         static_cast<off_t>(offset));
  if (slot->mapping == MAP_FAILED) {
    fail("cannot map {} of the optimizer's state from {}: {}; see `ulimit -v`", size_text(bytes),
         folder_.string(), errno_text());
  }
  void* const start = slot->mapping;
  return at::for_blob(start, sizes)
      .context(slot.release(), &free_slot)
      .options(dtype)
      .make_tensor();
}

void StateFile::free_slot(void* slot) {
  const std::unique_ptr<Slot> own(static_cast<Slot*>(slot));
  if (own->mapping != MAP_FAILED) ::munmap(own->mapping, own->bytes);
  own->file->heap_.give_back(own->offset, own->bytes);
}

const StateFile::Slot* StateFile::slot_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  return tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<Slot>(
      &free_slot);
}

bool StateFile::holds(const at::Tensor& tensor) { return slot_of(tensor) != nullptr; }

void StateFile::read(const at::Tensor& part, const at::Tensor& out) {
  const Slot& slot = *slot_of(part);
  const int file = slot.file->file_.get();
  const off_t offset = slot.offset_of(part);
  for (off_t done = 0; std::cmp_less(done, out.nbytes()); done += kHintBytes) {
    ::posix_fadvise(file, offset + kFetchAheadBytes + done, kHintBytes, POSIX_FADV_WILLNEED);
  }
  if (transfer_all(&::pread, file, out, offset)) return;
  fail(
      "cannot read the optimizer's state from {}: {}; check the disk, and resume from a checkpoint",
      slot.file->folder_.string(), errno_text());
}

bool StateFile::write(const at::Tensor& part, const at::Tensor& values) {
  const Slot& slot = *slot_of(part);
  return transfer_all(&::pwrite, slot.file->file_.get(), values, slot.offset_of(part));
}

void StateFile::unmap(const at::Tensor& tensor) {
  if (const Slot* slot = slot_of(tensor)) ::madvise(slot->mapping, slot->bytes, MADV_DONTNEED);
}

}  // namespace muster::detail

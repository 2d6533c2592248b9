#include "fsdp/common_memory.h"

#include <ATen/ops/from_blob.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <random>

#include "base/fail.h"
#include "base/memory.h"
#include "base/text.h"
#include "core/comm/agreement.h"
#include "core/comm/memory_file.h"

namespace muster::fsdp {
namespace {

/// How another process of the machine finds a file in memory.
struct FileCard {
  std::int64_t process = 0;
  std::int64_t descriptor = -1;
  /// In the file's name, which tells it from those of other machines.
  std::int64_t token = 0;

  std::string name() const { return fmt::format("muster-{:x}", token); }
};

/// A rank whose slices are empty must still make the calls that its tensor-parallel peers do.
std::size_t bytes_for(std::int64_t count, at::ScalarType dtype) {
  return std::max<std::int64_t>(count, 1) * c10::elementSize(dtype);
}

Descriptor create_file(std::size_t bytes, FileCard& card) {
  // Going past `ulimit -f` would end the process.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) return {};
  std::random_device entropy;
  card.token = std::uniform_int_distribution<std::int64_t>()(entropy);
  Descriptor file = core::create_memory_file(card.name(), bytes);
  card.process = ::getpid();
  card.descriptor = file.get();
  return file;
}

Descriptor open_file(const FileCard& card) {
  return core::open_memory_file(fmt::format("/proc/{}/fd/{}", card.process, card.descriptor),
                                card.name());
}

}  // namespace

std::shared_ptr<CommonMemory> CommonMemory::create(core::ProcessGroup& process_group,
                                                   const std::string& unit, std::int64_t count,
                                                   at::ScalarType dtype) {
  if (!process_group.device().is_cpu()) return nullptr;
  const std::string tag = "finding common memory for " + unit;
  const bool is_first = process_group.rank() == 0;
  std::vector<FileCard> cards(process_group.size());
  Descriptor file;
  if (is_first) file = create_file(bytes_for(count, dtype), cards.front());
  const auto card_bytes = static_cast<std::int64_t>(cards.size() * sizeof(FileCard));
  process_group.run(core::all_gather(tag, at::from_blob(cards.data(), {card_bytes}, at::kByte)));
  if (!is_first) file = open_file(cards.front());
  const auto memory = std::make_shared<CommonMemory>(file.get(), count, dtype);
  std::vector<std::uint8_t> has_failed = {!memory->shared_ || !memory->private_};
  core::any_rank(process_group, tag, has_failed);
  return has_failed.front() != 0 ? nullptr : memory;
}

CommonMemory::CommonMemory(int file, std::int64_t count, at::ScalarType dtype)
    : count_(count),
      dtype_(dtype),
      bytes_(bytes_for(count, dtype)),
      shared_(map(file, PROT_READ | PROT_WRITE, MAP_SHARED)),
      private_(map(file, PROT_NONE, MAP_PRIVATE)) {}

at::Tensor CommonMemory::part(std::int64_t first, std::int64_t count) {
  return at::from_blob(
      shared_.get() + (first * c10::elementSize(dtype_)), {count},
      [self = shared_from_this()](void* /*data*/) {}, dtype_);
}

at::Tensor CommonMemory::whole() {
  std::shared_ptr<void> opening = opening_.lock();
  if (opening) {
    ::madvise(private_.get(), bytes_, MADV_DONTNEED);
  } else if (::mprotect(private_.get(), bytes_, PROT_READ | PROT_WRITE) == 0) {
    opening_ = opening = {private_.get(), [self = shared_from_this()](void* start) mutable {
                            ::madvise(start, self->bytes_, MADV_DONTNEED);
                            ::mprotect(start, self->bytes_, PROT_NONE);
                            self.reset();  // `opening_` keeps this function.
                          }};
  } else {
    fail("cannot use {} of weights: {}; see `ulimit -d`", size_text(bytes_), errno_text());
  }
  return at::from_blob(private_.get(), {count_}, [opening](void* /*data*/) {}, dtype_);
}

void CommonMemory::unmap(std::size_t first_byte, std::size_t bytes) const {
  const std::size_t start = first_byte / page_bytes() * page_bytes();
  ::madvise(shared_.get() + start, first_byte + bytes - start, MADV_DONTNEED);
}

void CommonMemory::discard(std::size_t first_byte, std::size_t bytes) const {
  const std::size_t start = whole_pages(first_byte);
  const std::size_t end = (first_byte + bytes) / page_bytes() * page_bytes();
  if (start < end) ::madvise(shared_.get() + start, end - start, MADV_REMOVE);
}

CommonMemory::Mapping CommonMemory::map(int file, int access, int sharing) const {
  void* start = ::mmap(nullptr, bytes_, access, sharing | MAP_NORESERVE, file, 0);
  return {start == MAP_FAILED ? nullptr : static_cast<std::byte*>(start), Unmap{bytes_}};
}

void CommonMemory::Unmap::operator()(std::byte* start) const { ::munmap(start, bytes); }

}  // namespace muster::fsdp

#include "core/comm/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "base/fail.h"
#include "base/memory.h"
#include "base/text.h"
#include "core/comm/memory_file.h"

namespace muster::core::shm {
namespace {

constexpr const char* kSegmentName = "muster";

std::size_t physical_bytes() {
  return static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES)) * page_bytes();
}

/// Most of the addresses that are left stay for the program's own tensors.
std::size_t share_of_addresses(std::size_t limit, int ranks) {
  constexpr std::size_t kSmallestBytes = std::size_t{2} << 20;
  std::size_t used_pages = 0;
  std::ifstream("/proc/self/statm") >> used_pages;
  const std::size_t left = limit - std::min(limit, used_pages * page_bytes());
  return std::max(kSmallestBytes, whole_pages(left / 8 / static_cast<std::size_t>(ranks)));
}

std::size_t segment_size(int ranks) {
  const std::size_t page = page_bytes();
  std::size_t size = physical_bytes();
  if (rlimit limit{}; ::getrlimit(RLIMIT_AS, &limit) == 0) {
    size = std::min(size, share_of_addresses(limit.rlim_cur, ranks));
  }
  // `ulimit -f` applies to this file too.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0) {
    size = std::min<std::size_t>(size, limit.rlim_cur / page * page);
  }
  return size;
}

struct stat status_of(const Descriptor& file) {
  struct stat status{};
  ::fstat(file.get(), &status);
  return status;
}

}  // namespace

Segment Segment::create(int ranks) {
  const std::size_t size = segment_size(ranks);
  Descriptor file = create_memory_file(kSegmentName, size);
  // The system drops this lock when the process ends, which is how the others find out.
  const flock lock{.l_type = F_WRLCK};
  if (!file || ::fcntl(file.get(), F_SETLK, &lock) != 0) {
    fail("cannot create shared memory: {}", errno_text());
  }
  return {std::move(file), size};
}

Segment Segment::open(const std::string& card, int rank) {
  std::string path;
  ino_t inode = 0;
  std::istringstream(card) >> path >> inode;
  Descriptor file = open_memory_file(path, kSegmentName);
  const std::string cause = file || errno == EINVAL ? "it is another file" : errno_text();
  const struct stat status = status_of(file);
  if (!file || status.st_ino != inode) {
    fail(
        "cannot open the shared memory of rank {} at {}: {}. All ranks must run as one user, on "
        "one machine and in one container",
        rank, path, cause);
  }
  return {std::move(file), static_cast<std::size_t>(status.st_size)};
}

Segment::Segment(Descriptor file, std::size_t size) : file_(std::move(file)), size_(size) {
  void* data =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file_.get(), 0);
  if (data == MAP_FAILED) {
    fail("cannot reserve {} of addresses for shared memory: {}; see `ulimit -v` and `ulimit -f`",
         size_text(size), errno_text());
  }
  // A core dump would fill in every page.
  ::madvise(data, size, MADV_DONTDUMP);
  ::madvise(data, size, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(data);
}

Segment::Segment(Segment&& other) noexcept
    : file_(std::move(other.file_)),
      size_(other.size_),
      data_(std::exchange(other.data_, nullptr)) {}

Segment::~Segment() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

std::string Segment::card() const {
  return fmt::format("/proc/{}/fd/{} {}", ::getpid(), file_.get(), status_of(file_).st_ino);
}

bool Segment::is_limited() const { return size_ < physical_bytes(); }

void Segment::give_up() const {
  const flock lock{.l_type = F_UNLCK};
  ::fcntl(file_.get(), F_SETLK, &lock);
}

bool Segment::owner_is_alive() const {
  flock lock{.l_type = F_WRLCK};
  return ::fcntl(file_.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace muster::core::shm

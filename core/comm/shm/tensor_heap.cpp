#include "core/comm/shm/tensor_heap.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <filesystem>
#include <fstream>

#include "base/fail.h"
#include "base/network.h"
#include "base/text.h"

namespace muster::core::shm {

// Machines of a cluster can have one name, and containers on a machine have one boot.
std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code absent;
  return fmt::format("{} {} {}", host_name(), boot,
                     std::filesystem::read_symlink("/proc/self/ns/pid", absent).string());
}

TensorHeap::TensorHeap(Peers peers, std::size_t staging_bytes)
    : peers_(std::move(peers)), heap_(peers_.header_bytes() + staging_bytes, peers_.own().size()) {
  if (peers_.own().size() <= peers_.header_bytes() + staging_bytes) {
    fail("`ulimit -f` leaves no room for shared memory; raise it");
  }
}

at::Tensor TensorHeap::allocate(std::int64_t count, at::ScalarType dtype) {
  const Segment& own = peers_.own();
  const std::size_t bytes = static_cast<std::size_t>(count) * c10::elementSize(dtype);
  const std::optional<std::size_t> offset = heap_.take(bytes);
  // Such a tensor passes through the staging area, to the same bits.
  if (!offset && own.is_limited()) return at::empty({count}, at::device(at::kCPU).dtype(dtype));
  if (!offset) {
    fail(
        "rank {} is out of memory: {} more do not fit in its {} of shared memory, which "
        "is all of the machine's memory; `muster plan` finds settings that fit",
        peers_.rank(), size_text(bytes), size_text(own.size()));
  }
  const auto give_back = [self = shared_from_this(), start = *offset, bytes](void* /*data*/) {
    self->heap_.give_back(start, bytes);
  };
  return at::from_blob(own.data() + *offset, {count}, give_back, dtype);
}

}  // namespace muster::core::shm

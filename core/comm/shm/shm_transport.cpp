#include "core/comm/shm/shm_transport.h"

#include <ATen/ops/from_blob.h>

#include "base/fail.h"
#include "base/heap.h"
#include "base/text.h"
#include "core/comm/host_transport.h"
#include "core/comm/shm/exchange.h"

namespace muster::core {
namespace {

/// Tensors keep this alive, so they may outlive the process group.
struct Memory {
  Memory(const Membership& membership, const Members& world, Seconds timeout)
      : peers(membership, world, timeout),
        own(peers.segment(membership.rank)),
        heap(heap_start(), own.size()) {
    if (own.size() <= heap_start()) fail("`ulimit -f` leaves no room for shared memory; raise it");
  }

  std::size_t heap_start() const { return peers.header_bytes() + shm::kStagingBytes; }

  shm::Peers peers;
  const shm::Segment& own;
  Heap heap;
};

class ShmTransport final : public HostTransport {
 public:
  ShmTransport(const Membership& membership, Seconds timeout)
      : HostTransport(membership.rank, membership.size),
        memory_(std::make_shared<Memory>(membership, world().members(), timeout)) {}
  ~ShmTransport() override { stop_worker(); }

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    const std::size_t bytes = static_cast<std::size_t>(count) * c10::elementSize(dtype);
    const std::optional<std::size_t> offset = memory_->heap.take(bytes);
    // Such a tensor passes through the staging area, to the same bits.
    if (!offset && memory_->own.is_limited()) return Transport::allocate(count, dtype);
    if (!offset) {
      fail(
          "rank {} is out of memory: {} more do not fit in its {} of shared memory, which "
          "is all of the machine's memory",
          world().rank(), size_text(bytes), size_text(memory_->own.size()));
    }
    const auto give_back = [memory = memory_, start = *offset, bytes](void* /*data*/) {
      memory->heap.give_back(start, bytes);
    };
    return at::from_blob(memory_->own.data() + *offset, {count}, give_back, dtype);
  }

 private:
  void disconnect(bool /*after_error*/) override {
    stop_worker();
    memory_->own.give_up();
    memory_.reset();
  }

  void exchange(const Members& members, const Collective& op) override {
    shm::exchange(memory_->peers, members, op);
  }

  std::shared_ptr<Memory> memory_;
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(const Membership& membership, Seconds timeout) {
  return std::make_unique<ShmTransport>(membership, timeout);
}

}  // namespace muster::core

#include "core/comm/shm/shm_transport.h"

#include <ATen/ops/from_blob.h>

#include "base/fail.h"
#include "core/comm/shm/exchange.h"
#include "core/comm/shm/heap.h"
#include "core/comm/worker.h"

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
  shm::Heap heap;
};

class ShmTransport final : public Transport {
 public:
  ShmTransport(const Membership& membership, Seconds timeout)
      : Transport(membership.rank, membership.size, c10::kCPU),
        memory_(std::make_shared<Memory>(membership, world().members(), timeout)) {}

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    const std::size_t bytes = static_cast<std::size_t>(count) * c10::elementSize(dtype);
    const std::optional<std::size_t> offset = memory_->heap.take(bytes);
    // Such a tensor passes through the staging area, to the same bits.
    if (!offset && memory_->own.is_limited()) return Transport::allocate(count, dtype);
    if (!offset) {
      fail(
          "rank {} is out of memory: {} MiB more do not fit in its {} MiB of shared memory, which "
          "is all of the machine's memory",
          world().rank(), bytes >> 20, memory_->own.size() >> 20);
    }
    const auto give_back = [memory = memory_, start = *offset, bytes](void* /*data*/) {
      memory->heap.give_back(start, bytes);
    };
    return at::from_blob(memory_->own.data() + *offset, {count}, give_back, dtype);
  }

  Work start(const Members& members, Collective op) override {
    return Work(worker_.start(task_for(members, std::move(op))));
  }
  void run(const Members& members, Collective op) override {
    const Traced traced(Activity::kWaiting, kWaitingName);
    worker_.run(task_for(members, std::move(op)));
  }

 private:
  std::function<void()> task_for(const Members& members, Collective op) {
    return [this, &members, op = std::move(op)] { shm::exchange(memory_->peers, members, op); };
  }

  std::shared_ptr<Memory> memory_;
  Worker worker_;
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(const Membership& membership, Seconds timeout) {
  return std::make_unique<ShmTransport>(membership, timeout);
}

}  // namespace muster::core

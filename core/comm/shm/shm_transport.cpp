#include "core/comm/shm/shm_transport.h"

#include <ATen/ops/from_blob.h>

#include "core/comm/shm/exchange.h"
#include "core/comm/shm/heap.h"
#include "core/comm/worker.h"
#include "settings/fail.h"

namespace muster::core {
namespace {

/// Tensors keep this alive, so they may outlive the process group.
struct Memory {
  static constexpr std::size_t kHeapStart = shm::Group::kHeaderBytes + shm::kStagingBytes;

  Memory(const Membership& membership, Seconds timeout)
      : group(membership, timeout),
        own(group.segment(membership.rank)),
        heap(kHeapStart, own.size()) {
    if (own.size() <= kHeapStart) fail("`ulimit -f` leaves no room for shared memory; raise it");
  }

  shm::Group group;
  const shm::Segment& own;
  shm::Heap heap;
};

class ShmTransport final : public ProcessGroup {
 public:
  ShmTransport(const Membership& membership, Seconds timeout)
      : ProcessGroup(membership.rank, membership.size, c10::kCPU),
        memory_(std::make_shared<Memory>(membership, timeout)) {}

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    const std::size_t bytes = static_cast<std::size_t>(count) * c10::elementSize(dtype);
    const std::optional<std::size_t> offset = memory_->heap.take(bytes);
    // Such a tensor passes through the staging area, to the same bits.
    if (!offset && memory_->own.is_limited()) return ProcessGroup::allocate(count, dtype);
    if (!offset) {
      fail(
          "rank {} is out of memory: {} MiB more do not fit in its {} MiB of shared memory, which "
          "is all of the machine's memory",
          rank(), bytes >> 20, memory_->own.size() >> 20);
    }
    const auto give_back = [memory = memory_, start = *offset, bytes](void* /*data*/) {
      memory->heap.give_back(start, bytes);
    };
    return at::from_blob(memory_->own.data() + *offset, {count}, give_back, dtype);
  }

  Work start(Collective op) override { return Work(worker_.start(task_for(std::move(op)))); }
  void run(Collective op) override {
    const Traced traced(Activity::kWaiting, kWaitingName);
    worker_.run(task_for(std::move(op)));
  }

 private:
  std::function<void()> task_for(Collective op) {
    check(op);
    return [this, op = std::move(op)] { shm::exchange(memory_->group, rank(), size(), op); };
  }

  std::shared_ptr<Memory> memory_;
  Worker worker_;
};

}  // namespace

std::unique_ptr<ProcessGroup> make_shm_transport(const Membership& membership, Seconds timeout) {
  return std::make_unique<ShmTransport>(membership, timeout);
}

}  // namespace muster::core

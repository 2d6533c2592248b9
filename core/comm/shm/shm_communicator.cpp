#include "core/comm/shm/shm_communicator.h"

#include <ATen/ops/from_blob.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "core/comm/shm/exchange.h"
#include "core/comm/shm/heap.h"
#include "settings/fail.h"

namespace muster::core {
namespace {

/// Tensors keep this alive, so they may outlive the communicator.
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

/// Started collectives run on a thread of their own, so that they overlap with computation.
class ShmCommunicator final : public Communicator {
 public:
  ShmCommunicator(const Membership& membership, Seconds timeout)
      : Communicator(membership.rank, membership.size),
        memory_(std::make_shared<Memory>(membership, timeout)),
        worker_([this](const std::stop_token& stop) { serve(stop); }) {}

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    const std::size_t bytes = static_cast<std::size_t>(count) * c10::elementSize(dtype);
    const std::optional<std::size_t> offset = memory_->heap.take(bytes);
    if (!offset) {
      fail(
          "rank {} is out of memory: {} MiB more do not fit in its {} MiB of shared memory, which "
          "is the smaller of the machine's memory and `ulimit -f`",
          rank(), bytes >> 20, memory_->own.size() >> 20);
    }
    const auto give_back = [memory = memory_, start = *offset, bytes](void* /*data*/) {
      memory->heap.give_back(start, bytes);
    };
    return at::from_blob(memory_->own.data() + *offset, {count}, give_back, dtype);
  }

  Work start(Collective op) override {
    op.check(size());
    std::promise<void> done;
    Work work(done.get_future());
    {
      const std::scoped_lock lock(mutex_);
      queue_.push_back({std::move(op), std::move(done)});
    }
    wake_.notify_one();
    return work;
  }

  void run(Collective op) override {
    std::unique_lock lock(mutex_);
    if (queue_.empty()) {
      // Saves waking the worker and being woken by it.
      op.check(size());
      execute(op);
      return;
    }
    lock.unlock();
    start(std::move(op)).wait();
  }

 private:
  struct Task {
    Collective op;
    std::promise<void> done;
  };

  void execute(const Collective& op) {
    // After a failure nobody knows which step the others are at, so any data could be the wrong
    // data.
    if (failure_) std::rethrow_exception(failure_);
    try {
      shm::exchange(memory_->group, rank(), size(), op);
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [&] { return !queue_.empty(); }) && !stop.stop_requested()) {
      // A task stays in the queue while it runs, which keeps `run` from overtaking it.
      Task& task = queue_.front();
      lock.unlock();
      std::exception_ptr error;
      try {
        execute(task.op);
      } catch (...) {
        error = std::current_exception();
      }
      // Its memory must be free by the time the caller allocates again.
      task.op = {};
      std::promise<void> done = std::move(task.done);
      lock.lock();
      queue_.pop_front();
      if (error) {
        done.set_exception(error);
      } else {
        done.set_value();
      }
    }
  }

  std::shared_ptr<Memory> memory_;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<Task> queue_;
  std::jthread worker_;
};

}  // namespace

std::unique_ptr<Communicator> make_shm_communicator(const Membership& membership, Seconds timeout) {
  return std::make_unique<ShmCommunicator>(membership, timeout);
}

}  // namespace muster::core

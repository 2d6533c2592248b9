#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "core/comm/process_group.h"

namespace muster::core {

/// How this rank reaches the others: a back end, which serves all of the rank's process groups.
class Transport {
 public:
  Transport(int rank, int size, c10::Device device);
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  c10::Device device() const { return device_; }
  /// The group of all ranks.
  ProcessGroup& world() const { return *world_; }
  /// Always the same object for the same arguments. `ranks` count in the job.
  ProcessGroup& group_of(const std::vector<int>& ranks, const std::string& label);

  /// `function` may run collectives of its own. It is not called for a send or a receive.
  void call_before_collectives(std::function<void(const Members&)> function) {
    before_collective_ = std::move(function);
  }
  void announce_collective(const Members& members) const {
    if (before_collective_ && !is_announced_) before_collective_(members);
  }
  /// See `ProcessGroup::announce_series`.
  std::shared_ptr<void> announce_series(const Members& members) {
    announce_collective(members);
    return {nullptr, [this, outer = std::exchange(is_announced_, true)](void* /*unused*/) {
              is_announced_ = outer;
            }};
  }

  // As in `ProcessGroup`, which has checked the call. A group has two ranks or more, and outlives
  // its calls.
  virtual at::Tensor allocate(std::int64_t count, at::ScalarType dtype);
  virtual Work start(const Members& members, Collective op) = 0;
  virtual void run(const Members& members, Collective op) { start(members, std::move(op)).wait(); }

  /// For the normal end of the process, and never after an error. It may wait for the other ranks.
  virtual void leave() {}
  /// Frees threads, sockets and memory, for a process that goes on. The groups stay, and refuse all
  /// calls. Unless `after_error`, it may wait for the other ranks.
  void close(bool after_error);
  void require_open() const;

 protected:
  virtual void disconnect(bool after_error) {
    if (!after_error) leave();
  }

 private:
  int rank_;
  int size_;
  c10::Device device_;
  std::mutex mutex_;
  std::map<std::pair<std::vector<int>, std::string>, ProcessGroup> groups_;
  ProcessGroup* world_;
  std::function<void(const Members&)> before_collective_;
  bool is_announced_ = false;
  std::atomic<bool> is_closed_ = false;
};

/// For a job of one rank.
std::unique_ptr<Transport> make_local_transport(c10::Device device);

}  // namespace muster::core

#pragma once

#include <future>
#include <memory>
#include <utility>

#include "core/comm/collective.h"

namespace muster::core {

/// A collective that is under way. It may be dropped unfinished.
class Work {
 public:
  Work() = default;
  explicit Work(std::future<void> done) : done_(std::move(done)) {}

  /// Throws if the collective failed. Waiting again, or for nothing, returns at once.
  void wait() {
    if (done_.valid()) done_.get();
  }

 private:
  std::future<void> done_;
};

/// How the ranks of a job exchange tensors.
///
/// Collectives run in the order in which they were started, which must be the same on all ranks. A
/// difference, a rank that ends and a time-out are all errors, after which every call fails.
class Communicator {
 public:
  Communicator(int rank, int size) : rank_(rank), size_(size) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// A flat tensor that collectives can use without copying it. Any other tensor works too.
  virtual at::Tensor allocate(std::int64_t count, at::ScalarType dtype) = 0;
  /// The tensors must be left alone until the work has been waited for.
  virtual Work start(Collective op) = 0;
  virtual void run(Collective op) { start(std::move(op)).wait(); }

 private:
  int rank_;
  int size_;
};

/// For a job of one rank.
std::unique_ptr<Communicator> make_lone_communicator();

}  // namespace muster::core

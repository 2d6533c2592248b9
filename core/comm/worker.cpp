#include "core/comm/worker.h"

namespace muster::core {

std::future<void> Worker::start(std::function<void()> task) {
  std::promise<void> done;
  std::future<void> result = done.get_future();
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back({std::move(task), std::move(done)});
  }
  wake_.notify_one();
  return result;
}

void Worker::run(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  if (queue_.empty()) {
    execute(task);
    return;
  }
  lock.unlock();
  start(std::move(task)).get();
}

void Worker::execute(const std::function<void()>& task) {
  if (failure_) std::rethrow_exception(failure_);
  try {
    task();
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
}

void Worker::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (wake_.wait(lock, stop, [&] { return !queue_.empty(); }) && !stop.stop_requested()) {
    // An entry stays in the queue while it runs, which keeps `run` from overtaking it.
    Entry& entry = queue_.front();
    lock.unlock();
    std::exception_ptr error;
    try {
      execute(entry.task);
    } catch (...) {
      error = std::current_exception();
    }
    // Its memory must be free by the time the caller allocates again.
    entry.task = nullptr;
    std::promise<void> done = std::move(entry.done);
    lock.lock();
    queue_.pop_front();
    if (error) {
      done.set_exception(error);
    } else {
      done.set_value();
    }
  }
}

}  // namespace muster::core

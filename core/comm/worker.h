#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <thread>

namespace muster::core {

/// Runs tasks one at a time and in order, on a thread of its own, so that they overlap with
/// computation. After one has thrown, all later ones throw the same: nobody knows then which step
/// the other ranks are at, so any data could be the wrong data.
class Worker {
 public:
  /// What the task holds is released before the result is ready.
  std::future<void> start(std::function<void()> task);
  /// Waits for it. If nothing is queued it runs here, which saves two threads a wake-up.
  void run(std::function<void()> task);

 private:
  struct Entry {
    std::function<void()> task;
    std::promise<void> done;
  };

  void execute(const std::function<void()>& task);
  void serve(const std::stop_token& stop);

  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<Entry> queue_;
  std::jthread thread_{[this](const std::stop_token& stop) { serve(stop); }};
};

}  // namespace muster::core

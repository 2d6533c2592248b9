#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace muster::detail {

/// Works ahead of its caller on threads of its own, and gives the results in order. The threads
/// start with none of the caller's thread-local state, such as autocast or a gradient mode.
template <typename Result>
class Prefetcher {
 public:
  using Task = std::function<Result()>;

  /// `next_task` is called by one thread at a time, and gives an empty task at the end. Tasks run
  /// side by side, at most `limit` ahead of the caller. With no workers, `next` does it all.
  Prefetcher(std::function<Task()> next_task, std::size_t workers, std::size_t limit)
      : next_task_(std::move(next_task)), limit_(limit) {
    workers_.reserve(workers);
    for (std::size_t i = 0; i < workers; ++i) {
      workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    }
  }
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  /// Waits for the tasks that are running, and starts no more.
  ~Prefetcher() {
    for (std::jthread& worker : workers_) worker.request_stop();
  }

  /// Empty at the end. Throws what the task, or the making of it, threw. After either, it must not
  /// be called again.
  std::optional<Result> next() {
    if (workers_.empty()) return finish(next_task_());
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !results_.empty(); });
    auto result = std::move(results_.front());
    results_.pop_front();
    lock.unlock();
    changed_.notify_all();
    return result.get();
  }

 private:
  static std::optional<Result> finish(const Task& task) {
    return task ? std::optional(task()) : std::nullopt;
  }

  void work(const std::stop_token& stop) {
    while (true) {
      std::unique_lock turn(turn_mutex_);
      std::promise<std::optional<Result>> result;
      {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, stop, [&] { return has_ended_ || results_.size() < limit_; });
        if (has_ended_ || stop.stop_requested()) return;
        results_.push_back(result.get_future());
      }
      changed_.notify_all();
      try {
        has_ended_ = true;  // It stays so if there is an exception.
        const Task task = next_task_();
        has_ended_ = !task;
        turn.unlock();
        result.set_value(finish(task));
      } catch (...) {
        result.set_exception(std::current_exception());
      }
    }
  }

  std::function<Task()> next_task_;
  std::size_t limit_;
  /// Guards `next_task_` and `has_ended_`.
  std::mutex turn_mutex_;
  bool has_ended_ = false;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::future<std::optional<Result>>> results_;
  /// Last, so that they are joined first.
  std::vector<std::jthread> workers_;
};

}  // namespace muster::detail

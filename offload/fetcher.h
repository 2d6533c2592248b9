#pragma once

#include <c10/core/Event.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "core/io/mapping.h"
#include "offload/arena.h"
#include "offload/prefetch_order.h"
#include "offload/source.h"

// Note [Room for fetched weights]
// A plan leaves room for its largest offloaded layer. The weights in use, those that are prefetched
// and those that linger stay within that together, unless one operator alone needs more.
// - A weight is dropped as soon as its operator ends. Only a copy that is likely to be used again
//   lingers, until its room is needed. A tied weight is expected once for each of its names.
// - On the CPU a weight is mapped from its file where it can be, so there is no copy. Prefetching
//   only fills the system's cache, and takes no room.
// - Nothing tells us that a forward pass has ended. So prefetching stops before the weight that
//   passes begin with, and whatever is left goes when no operator has run for a moment.
namespace muster::offload {

/// Brings the offloaded weights of one model to one device. Any thread may use it.
class Fetcher {
 public:
  struct Weight {
    Source source;
    std::int64_t count = 0;
    at::ScalarType dtype{};
    /// Above 1 if it is tied.
    std::size_t names = 1;

    std::size_t bytes() const { return static_cast<std::size_t>(count) * c10::elementSize(dtype); }
  };

  /// Weights are known by their place in `weights`, which is the order of the model.
  Fetcher(c10::Device device, std::size_t room_bytes, bool prefetches, std::vector<Weight> weights);

  /// The next operator needs it, so its other weights must not push it out.
  void announce(std::size_t weight);
  /// The memory stays until `release`. Calls for one weight must not overlap.
  void* acquire(std::size_t weight);
  /// Starts on the weights that are expected next.
  void look_ahead();
  /// Throws if the acquired memory has not held the weight's values all along.
  void verify(std::size_t weight);
  void release(std::size_t weight);

  /// The values in memory that may be written to, outside the room.
  at::Tensor copy_of(std::size_t weight);
  /// Gives a weight that is not acquired new values.
  void replace(std::size_t weight, Source source);
  /// See `Source::pin`. Call it before any weight is acquired.
  void pin_sources();

 private:
  using Lock = std::unique_lock<std::mutex>;
  enum class State : std::uint8_t { kAway, kQueued, kLoading, kPrefetched, kInUse, kLingering };

  struct Memory {
    std::unique_ptr<core::Mapping> mapping;
    std::shared_ptr<void> block;
    /// Flat. Undefined with a mapping.
    at::Tensor tensor;
    /// On a device: the stream that it was allocated on, and that stream's progress by then.
    std::optional<c10::Stream> stream;
    std::optional<c10::Event> allocated;
  };

  struct Entry {
    Weight weight;
    State state = State::kAway;
    Memory memory;
    bool is_filled = false;
    bool is_announced = false;
    bool is_read_ahead = false;
    bool is_used_in_a_row = false;
    std::size_t uses = 0;

    bool has_uses_left() const { return uses % weight.names != 0; }
  };

  void make_room(Lock& lock, std::size_t bytes);
  void allocate(std::size_t weight);
  void fill(Lock& lock, std::size_t weight);
  void drop(std::size_t weight);
  bool is_spare(std::size_t weight) const;
  void drop_spares();

  std::vector<std::size_t> expected() const;
  void prefetch_to_cache();
  void prefetch_to_device();
  void serve(const std::stop_token& stop);
  void serve_one(Lock& lock, std::size_t weight);

  c10::Device device_;
  std::size_t room_bytes_;
  bool prefetches_;
  std::optional<c10::Stream> side_stream_;

  std::mutex mutex_;
  Arena arena_;
  std::vector<Entry> entries_;
  PrefetchOrder prefetch_order_;
  /// The weights that have memory, oldest first, and its size.
  std::vector<std::size_t> present_;
  std::size_t present_bytes_ = 0;
  bool has_looked_ahead_ = true;
  std::deque<std::size_t> queue_;
  bool is_asleep_ = false;
  std::condition_variable filled_;
  std::condition_variable_any wake_;
  std::jthread thread_{[this](const std::stop_token& stop) { serve(stop); }};
};

}  // namespace muster::offload

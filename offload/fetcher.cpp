#include "offload/fetcher.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <ranges>

#include "base/fail.h"
#include "core/io/archived.h"
#include "core/tensor/interceptor.h"
#include "core/text.h"
#include "core/torch/cpu_allocator.h"

namespace muster::offload {
namespace {

/// Below this size, reading is cheaper than mapping, and malloc reuses memory well by itself.
constexpr std::size_t kSmallWeightBytes = std::size_t{64} << 10;
constexpr std::size_t kLookAhead = 32;
constexpr std::chrono::milliseconds kMoment(100);

c10::Stream current_stream_of(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

std::optional<c10::Stream> side_stream_of(c10::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

}  // namespace

Fetcher::Fetcher(c10::Device device, std::size_t room_bytes, bool prefetches,
                 std::vector<Weight> weights)
    : device_(device),
      room_bytes_(room_bytes),
      prefetches_(prefetches),
      side_stream_(side_stream_of(device)),
      arena_(room_bytes),
      prefetch_order_(weights.size()) {
  const Lock lock(mutex_);
  entries_.reserve(weights.size());
  for (Weight& weight : weights) entries_.push_back({.weight = std::move(weight)});
}

void Fetcher::announce(std::size_t weight) {
  const Lock lock(mutex_);
  entries_[weight].is_announced = entries_[weight].state != State::kAway;
}

void* Fetcher::acquire(std::size_t weight) {
  Lock lock(mutex_);
  Entry& entry = entries_[weight];
  entry.is_used_in_a_row |= prefetch_order_.note_use(weight) && entry.weight.names == 1;
  ++entry.uses;
  entry.is_read_ahead = false;
  has_looked_ahead_ = false;
  // Another thread may start to prefetch it while this one waits for room.
  do {
    filled_.wait(lock, [&] { return entry.state != State::kLoading; });
    if (entry.state == State::kAway) make_room(lock, entry.weight.bytes());
  } while (entry.state == State::kLoading);
  std::erase(queue_, weight);
  if (entry.state == State::kAway) allocate(weight);
  if (!entry.is_filled) fill(lock, weight);
  entry.state = State::kInUse;
  entry.is_announced = false;
  const Memory& memory = entry.memory;
  return memory.mapping ? memory.mapping->data() : memory.tensor.mutable_data_ptr();
}

void Fetcher::verify(std::size_t weight) {
  const Entry& entry = entries_[weight];
  if (!entry.memory.mapping) return;
  const core::StoredTensor& stored = *entry.weight.source.stored();
  core::require_unchanged(*stored.file);
  if (!entry.memory.mapping->is_intact()) {
    fail("cannot read '{}' from {}; check the disk", stored.spec.name,
         stored.file->path().string());
  }
}

void Fetcher::release(std::size_t weight) {
  const Lock lock(mutex_);
  Entry& entry = entries_[weight];
  // The allocator will hand the memory to the stream that it came from.
  if (const auto& home = entry.memory.stream; home && *home != current_stream_of(device_)) {
    c10::Event used(device_.type());
    used.record(current_stream_of(device_));
    used.block(*home);
  }
  const bool is_copy = !entry.memory.mapping && (side_stream_ ? entry.weight.source.is_on_host()
                                                              : entry.memory.block != nullptr);
  if (is_copy && (entry.has_uses_left() || entry.is_used_in_a_row)) {
    entry.state = State::kLingering;
  } else {
    drop(weight);
  }
  if (prefetches_ && side_stream_) prefetch_to_device();
  if ((!present_.empty() || arena_.has_pages()) && std::exchange(is_asleep_, false)) {
    wake_.notify_one();
  }
}

at::Tensor Fetcher::copy_of(std::size_t weight) {
  Lock lock(mutex_);
  const Weight wanted = entries_[weight].weight;
  lock.unlock();
  at::Tensor copy = at::empty({wanted.count}, at::device(device_).dtype(wanted.dtype));
  wanted.source.read(0, copy);
  return copy;
}

void Fetcher::replace(std::size_t weight, Source source) {
  Lock lock(mutex_);
  Entry& entry = entries_[weight];
  filled_.wait(lock, [&] { return entry.state != State::kLoading; });
  if (entry.state != State::kAway) drop(weight);
  entry.weight.source = std::move(source);
}

void Fetcher::pin_sources() {
  const Lock lock(mutex_);
  for (Entry& entry : entries_) {
    const bool is_done = entry.weight.source.pin(device_);
    core::trim_cpu_allocator();  // It would keep the old memory of all of them.
    if (is_done) continue;
    core::warn(
        "no more memory can be pinned, so some offloaded weights will reach the GPU more slowly");
    return;
  }
}

void Fetcher::make_room(Lock& lock, std::size_t bytes) {
  const auto is_lingering = [&](std::size_t other) {
    return is_spare(other) && entries_[other].state == State::kLingering;
  };
  const auto is_loading = [&](std::size_t other) {
    return entries_[other].state == State::kLoading;
  };
  while (present_bytes_ + bytes > room_bytes_) {
    // A prefetched weight that is in the way was a wrong guess, and the last is the furthest off.
    const auto prefetched = std::ranges::find_if(
        present_ | std::views::reverse,
        [&](std::size_t other) { return is_spare(other) && !is_lingering(other); });
    if (prefetched != present_.rend()) {
      drop(*prefetched);
    } else if (std::ranges::any_of(present_, is_loading)) {
      filled_.wait(lock);
    } else if (const auto oldest = std::ranges::find_if(present_, is_lingering);
               oldest != present_.end()) {
      drop(*oldest);
    } else {
      return;
    }
  }
}

void Fetcher::allocate(std::size_t weight) {
  Entry& entry = entries_[weight];
  const auto& [source, count, dtype, names] = entry.weight;
  const std::size_t bytes = entry.weight.bytes();
  const bool is_large_on_cpu = device_.is_cpu() && bytes >= kSmallWeightBytes;
  Memory memory{.tensor = source.as_they_are(device_, dtype)};
  if (is_large_on_cpu && source.can_be_mapped_as(dtype)) {
    memory.mapping = core::Mapping::make(*source.stored()->file, source.stored()->offset, bytes);
  }
  entry.is_filled = memory.mapping || memory.tensor.defined();
  if (memory.mapping) {
    std::size_t mapped = bytes;
    for (const std::size_t other : present_) {
      if (entries_[other].memory.mapping) mapped += entries_[other].weight.bytes();
    }
    arena_.shrink_to(room_bytes_ - std::min(mapped, room_bytes_));
  } else if (!entry.is_filled && is_large_on_cpu) {
    memory.block = arena_.allocate(bytes);
    memory.tensor = at::from_blob(memory.block.get(), {count}, dtype);
  } else if (!entry.is_filled) {
    memory.tensor = at::empty({count}, at::device(device_).dtype(dtype));
    if (side_stream_) {
      memory.stream = current_stream_of(device_);
      memory.allocated.emplace(device_.type()).record(*memory.stream);
    }
  }
  entry.memory = std::move(memory);
  present_.push_back(weight);
  present_bytes_ += bytes;
}

void Fetcher::fill(Lock& lock, std::size_t weight) {
  Entry& entry = entries_[weight];
  entry.state = State::kLoading;
  lock.unlock();
  bool is_done = false;
  const auto finish = c10::make_scope_exit([&] {
    lock.lock();
    entry.is_filled = is_done;
    entry.state = State::kPrefetched;
    if (!is_done) drop(weight);
    filled_.notify_all();
  });
  const Source& source = entry.weight.source;
  if (side_stream_ && source.is_on_host()) {
    const c10::StreamGuard on_side_stream(*side_stream_);
    entry.memory.allocated->block(*side_stream_);
    // Waiting here, even after an error, makes the memory safe for any stream. It also keeps pinned
    // pieces from piling up while the host runs ahead of the device.
    std::exception_ptr failure;
    try {
      source.read(0, entry.memory.tensor);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    c10::Event copied(device_.type());
    copied.record(*side_stream_);
    copied.synchronize();
    if (failure) std::rethrow_exception(failure);
  } else {
    source.read(0, entry.memory.tensor);
  }
  is_done = true;
}

void Fetcher::drop(std::size_t weight) {
  Entry& entry = entries_[weight];
  entry.memory = {};
  entry.state = State::kAway;
  entry.is_filled = entry.is_announced = false;
  std::erase(queue_, weight);
  std::erase(present_, weight);
  present_bytes_ -= entry.weight.bytes();
}

bool Fetcher::is_spare(std::size_t weight) const {
  const Entry& entry = entries_[weight];
  return entry.state != State::kInUse && entry.state != State::kLoading && !entry.is_announced;
}

void Fetcher::drop_spares() {
  for (const std::size_t weight : std::vector(present_)) {
    entries_[weight].is_announced = false;  // Its operator failed.
    if (is_spare(weight)) drop(weight);
  }
  arena_.shrink_to(0);
}

void Fetcher::look_ahead() {
  const Lock lock(mutex_);
  if (!prefetches_ || std::exchange(has_looked_ahead_, true)) return;
  if (side_stream_) {
    prefetch_to_device();
  } else {
    prefetch_to_cache();
  }
}

std::vector<std::size_t> Fetcher::expected() const {
  std::vector<std::size_t> next = prefetch_order_.next(kLookAhead);
  const auto next_pass = std::ranges::find_if(next, [&](std::size_t weight) {
    return side_stream_ && prefetch_order_.is_first(weight) && !entries_[weight].has_uses_left();
  });
  next.erase(next_pass, next.end());
  return next;
}

void Fetcher::prefetch_to_cache() {
  std::size_t ahead = 0;
  for (const std::size_t weight : expected()) {
    if (ahead >= room_bytes_) break;
    Entry& entry = entries_[weight];
    const core::StoredTensor* stored = entry.weight.source.stored();
    if (stored == nullptr || entry.state != State::kAway) continue;
    ahead += entry.weight.bytes();
    if (std::exchange(entry.is_read_ahead, true) || !stored->strides.empty() ||
        core::is_cached(*stored->file, stored->offset, stored->spec.bytes())) {
      continue;
    }
    queue_.push_back(weight);
    wake_.notify_one();
  }
}

void Fetcher::prefetch_to_device() {
  const auto stays = [&](std::size_t weight) {
    return entries_[weight].state == State::kInUse || entries_[weight].state == State::kLingering;
  };
  std::size_t taken = 0;
  for (const std::size_t weight : present_) {
    if (stays(weight)) taken += entries_[weight].weight.bytes();
  }
  std::vector<std::size_t> wanted;
  for (const std::size_t weight : expected()) {
    if (stays(weight) || !entries_[weight].weight.source.is_on_host()) continue;
    taken += entries_[weight].weight.bytes();
    if (taken > room_bytes_) break;
    wanted.push_back(weight);
  }
  for (const std::size_t weight : std::vector(present_)) {
    if (is_spare(weight) && !stays(weight) && std::ranges::find(wanted, weight) == wanted.end()) {
      drop(weight);
    }
  }
  for (const std::size_t weight : wanted) {
    Entry& entry = entries_[weight];
    if (entry.state != State::kAway) continue;
    if (present_bytes_ + entry.weight.bytes() > room_bytes_) return;
    try {
      allocate(weight);
    } catch (const c10::Error&) {
      return;  // The device is full. If it still is when the weight is needed, that will say so.
    }
    entry.state = State::kQueued;
    queue_.push_back(weight);
    wake_.notify_one();
  }
}

void Fetcher::serve(const std::stop_token& stop) {
  const core::NoInterception own_operators;
  // A thread starts on device 0, and would open a context there for its streams and events.
  if (side_stream_) c10::impl::VirtualGuardImpl(device_.type()).setDevice(side_stream_->device());
  const auto has_work = [&] { return !queue_.empty(); };
  Lock lock(mutex_);
  while (!stop.stop_requested()) {
    if (has_work()) {
      const std::size_t weight = queue_.front();
      queue_.pop_front();
      serve_one(lock, weight);
    } else if (present_.empty() && !arena_.has_pages()) {
      is_asleep_ = true;
      wake_.wait(lock, stop, [&] { return has_work() || !is_asleep_; });
    } else {
      const auto before = core::operators_so_far();
      wake_.wait_for(lock, stop, kMoment, has_work);
      if (!has_work() && before && before == core::operators_so_far()) drop_spares();
    }
  }
}

void Fetcher::serve_one(Lock& lock, std::size_t weight) {
  if (side_stream_) {
    try {
      fill(lock, weight);
    } catch (const std::exception&) {
      return;  // An operator that needs the weight will try again, and get the error itself.
    }
  } else if (const core::StoredTensor* current = entries_[weight].weight.source.stored()) {
    const core::StoredTensor stored = *current;
    lock.unlock();
    core::read_ahead(*stored.file, stored.offset, stored.spec.bytes());
    lock.lock();
  }
}

}  // namespace muster::offload

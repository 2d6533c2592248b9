// Everything runs at once, so streams and events are only vector clocks that tell what was ordered.
// All devices share the streams.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string_view>

#include "tests/mock/counts.h"
#include "tests/mock/device.h"

namespace muster::test::mock {
namespace {

/// Stream 0 is the default one. Then come those of high priority, and then the pool.
constexpr std::size_t kUrgentStreams = 3;
constexpr std::size_t kPoolStreams = 2;
constexpr std::size_t kStreams = 1 + kUrgentStreams + kPoolStreams;

/// For each stream: how many of its uses are known to have finished.
using Ticks = std::array<std::uint64_t, kStreams>;

std::size_t hash_of(std::span<const std::byte> bytes) {
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

struct Use {
  const std::byte* begin;
  const std::byte* end;
  std::size_t stream;
  std::uint64_t tick;
  bool is_write;
};

struct Block {
  std::size_t stream;
  c10::DeviceIndex device;
  std::size_t bytes;
  std::vector<Use> uses;
};

/// A copy to or from pinned memory that the host has not waited for. The mock cannot see what the
/// host does meanwhile. So it checks afterwards that the memory has not changed, and holds back
/// the values of a copy to the host.
struct HostCopy {
  const void* block;
  std::span<std::byte> memory;
  std::size_t stream;
  std::uint64_t tick;
  std::size_t hash;
  /// Empty for a copy to the device.
  std::vector<std::byte> arriving;
};

struct State {
  std::mutex mutex;
  std::array<Ticks, kStreams> streams{};
  std::size_t urgent_requests = 0;
  std::size_t pool_requests = 0;
  Ticks host{};
  /// The part of that which the threads that compute have waited for.
  Ticks awaited{};
  std::vector<HostCopy> host_copies;
  Counts counts;
  std::map<const void*, Block> blocks;
  std::set<const void*> pinned;
  std::array<Usage, kDeviceCount> usage{};
  std::vector<std::string> races;

  bool is_before(const Use& use, std::size_t stream) const {
    return use.tick <= std::max(streams[stream][use.stream], host[use.stream]);
  }

  void finish_host_copies(const std::function<bool(const HostCopy&)>& is_done) {
    std::erase_if(host_copies, [&](const HostCopy& copy) {
      if (!is_done(copy)) return false;
      if (hash_of(copy.memory) != copy.hash) {
        races.push_back(
            fmt::format("the host wrote pinned memory that stream {} may still use", copy.stream));
      }
      std::ranges::copy(copy.arriving, copy.memory.begin());
      return true;
    });
  }
};

/// Never destroyed, as tensors may outlive it.
State& state() {
  static auto* const instance = new State;
  return *instance;
}

thread_local std::size_t current_stream = 0;
thread_local c10::DeviceIndex current_device = 0;
thread_local bool has_chosen_device = ::gettid() == ::getpid();
/// Whether it has launched anything on the default stream. A watchdog or a fetcher has not.
thread_local bool computes = false;

c10::Stream stream_number(c10::Device device, std::size_t number) {
  return c10::Stream(c10::Stream::UNSAFE, device, static_cast<c10::StreamId>(number));
}

void learn(Ticks& known, const Ticks& other) {
  for (std::size_t i = 0; i < known.size(); ++i) known[i] = std::max(known[i], other[i]);
}

/// Call it with the lock.
void wait_for(const Ticks& ticks) {
  state().finish_host_copies([&](const HostCopy& copy) { return copy.tick <= ticks[copy.stream]; });
  if (!computes) return;
  const Ticks before = state().awaited;
  learn(state().awaited, ticks);
  if (state().awaited != before) ++state().counts.host_waits;
}

class Streams final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDevice.type(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Device getDevice() const override {
    if (!std::exchange(has_chosen_device, true)) {
      const std::scoped_lock lock(state().mutex);
      ++state().counts.stray_threads;
    }
    return {type(), current_device};
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDeviceCount, "there is no device ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
    has_chosen_device = true;
  }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }

  c10::Stream getStream(c10::Device device) const override {
    return stream_number(device, current_stream);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_number(device, 0);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool urgent) const override {
    const std::scoped_lock lock(state().mutex);
    if (urgent) return stream_number(device, 1 + (state().urgent_requests++ % kUrgentStreams));
    return stream_number(device, 1 + kUrgentStreams + (state().pool_requests++ % kPoolStreams));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_number(stream.device(),
                         std::exchange(current_stream, static_cast<std::size_t>(stream.id())));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    const std::scoped_lock lock(state().mutex);
    if (*event == nullptr) *event = new Ticks;
    *static_cast<Ticks*>(*event) = state().streams.at(stream.id());
  }
  void block(void* event, const c10::Stream& stream) const override {
    const std::scoped_lock lock(state().mutex);
    learn(state().streams.at(stream.id()), *static_cast<Ticks*>(event));
  }
  bool queryEvent(void* event) const override {
    const std::scoped_lock lock(state().mutex);
    learn(state().host, *static_cast<Ticks*>(event));
    // A real one may well say no, so a thread that asks is one that would poll.
    if (computes) wait_for(*static_cast<Ticks*>(event));
    return true;
  }
  void synchronizeEvent(void* event) const override {
    const std::scoped_lock lock(state().mutex);
    learn(state().host, *static_cast<Ticks*>(event));
    wait_for(*static_cast<Ticks*>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Ticks*>(event);
  }
};

class Memory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes + 1);
    std::memset(memory, 0xFF, bytes);  // NaNs, so that luck cannot pass a test.
    const std::scoped_lock lock(state().mutex);
    state().blocks[memory] = {current_stream, current_device, bytes, {}};
    Usage& usage = state().usage.at(current_device);
    usage.bytes += bytes;
    usage.peak_bytes = std::max(usage.peak_bytes, usage.bytes);
    return {memory, memory, &release, {kDevice.type(), current_device}};
  }
  void copy_data(void* destination, const void* source, std::size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

 private:
  /// A caching allocator would hand it to the allocating stream's next operator.
  static void release(void* memory) {
    const std::scoped_lock lock(state().mutex);
    const Block block = state().blocks.extract(memory).mapped();
    state().usage.at(block.device).bytes -= block.bytes;
    for (const Use& use : block.uses) {
      if (!state().is_before(use, block.stream)) {
        state().races.push_back(fmt::format("freed while stream {} may use it", use.stream));
      }
    }
    c10::free_cpu(memory);
  }
};

class PinnedMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes + 1);
    const std::scoped_lock lock(state().mutex);
    state().pinned.insert(memory);
    return {memory, memory, &release, c10::kCPU};
  }
  void copy_data(void* destination, const void* source, std::size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

 private:
  static void release(void* memory) {
    const std::scoped_lock lock(state().mutex);
    // LibTorch would keep it until its copies are done.
    state().finish_host_copies([&](const HostCopy& copy) { return copy.block == memory; });
    state().pinned.erase(memory);
    c10::free_cpu(memory);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const pinned = new PinnedMemory;
    return pinned;
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

void note_use(const void* storage, const std::byte* begin, const std::byte* end, bool is_write) {
  const std::scoped_lock lock(state().mutex);
  // The storage of a gathered parameter starts inside its block.
  std::vector<Use>& uses = std::prev(state().blocks.upper_bound(storage))->second.uses;
  std::erase_if(uses, [&](const Use& earlier) {
    const bool is_ordered = state().is_before(earlier, current_stream);
    if (!is_ordered && (is_write || earlier.is_write) && earlier.begin < end &&
        begin < earlier.end) {
      state().races.push_back(fmt::format("stream {} {} {} bytes that stream {} may still use",
                                          current_stream, is_write ? "wrote" : "read", end - begin,
                                          earlier.stream));
    }
    return is_ordered && begin <= earlier.begin && earlier.end <= end &&
           (is_write || !earlier.is_write);
  });
  uses.push_back(
      {begin, end, current_stream, ++state().streams[current_stream][current_stream], is_write});
}

void count_received(const at::Tensor& source, const at::Tensor& destination) {
  if (destination.is_cpu() || source.device() == destination.device()) return;
  const std::scoped_lock lock(state().mutex);
  Usage& usage = state().usage.at(destination.device().index());
  usage.received_bytes += source.nbytes();
  if (current_stream != 0 && state().pinned.contains(source.storage().data())) {
    usage.staged_bytes += source.nbytes();
  }
}

/// Whether a copy can go on while the host does.
bool is_pinned_run(const at::Tensor& tensor) {
  const std::scoped_lock lock(state().mutex);
  return tensor.is_contiguous() && state().pinned.contains(tensor.storage().data());
}

void copy_behind_the_host(const at::Tensor& pinned, bool is_written,
                          const std::function<void()>& copy) {
  const std::span memory(static_cast<std::byte*>(pinned.mutable_data_ptr()), pinned.nbytes());
  const void* block = pinned.storage().data();
  {
    const std::scoped_lock lock(state().mutex);
    state().finish_host_copies([&](const HostCopy& earlier) {
      const bool conflicts = (is_written || !earlier.arriving.empty()) && earlier.block == block &&
                             earlier.memory.begin() < memory.end() &&
                             memory.begin() < earlier.memory.end();
      if (conflicts && earlier.tick > state().streams[current_stream][earlier.stream]) {
        state().races.push_back(fmt::format("streams {} and {} use the same pinned memory",
                                            current_stream, earlier.stream));
      }
      return conflicts;
    });
  }
  copy();
  std::vector<std::byte> arriving;
  if (is_written) {
    arriving.assign(memory.begin(), memory.end());
    std::ranges::fill(memory, std::byte{0xFF});
  }
  const std::size_t hash = hash_of(memory);
  const std::scoped_lock lock(state().mutex);
  state().host_copies.push_back({block, memory, current_stream,
                                 state().streams[current_stream][current_stream], hash,
                                 std::move(arriving)});
}

}  // namespace

void register_streams_and_memory() {
  c10::register_privateuse1_backend("mock");
  const c10::impl::DeviceGuardImplRegistrar registration(kDevice.type(), new Streams);
  c10::SetAllocator(kDevice.type(), new Memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

void register_devices() {
  static std::once_flag once;
  std::call_once(once, [] {
    register_streams_and_memory();
    register_operators();
  });
}

c10::Device device(c10::DeviceIndex index) {
  register_devices();
  return {kDevice.type(), index};
}

Usage usage(c10::Device device) {
  const std::scoped_lock lock(state().mutex);
  return state().usage.at(device.index());
}

void reset_usage() {
  const std::scoped_lock lock(state().mutex);
  for (Usage& usage : state().usage) usage = {.bytes = usage.bytes, .peak_bytes = usage.bytes};
}

Counts take_counts() {
  const std::scoped_lock lock(state().mutex);
  return std::exchange(state().counts, {});
}

void count_launches(std::size_t launches) {
  computes |= current_stream == 0;
  const std::scoped_lock lock(state().mutex);
  state().counts.launches += launches;
}

void count_collective(std::size_t sent_bytes) {
  const std::scoped_lock lock(state().mutex);
  ++state().counts.collectives;
  state().counts.sent_bytes += sent_bytes;
}

void wait_for_stream() {
  const std::scoped_lock lock(state().mutex);
  wait_for(state().streams[current_stream]);
}

void run_copy(const at::Tensor& source, const at::Tensor& destination, bool non_blocking,
              const std::function<void()>& copy) {
  count_launches(1);
  count_received(source, destination);
  if (!source.is_cpu() && !destination.is_cpu()) {
    copy();
    return;
  }
  const at::Tensor& host_side = source.is_cpu() ? source : destination;
  if (current_stream == 0) {
    const std::scoped_lock lock(state().mutex);
    state().counts.unoverlapped_bytes += host_side.nbytes();
  }
  if (non_blocking && is_pinned_run(host_side)) {
    copy_behind_the_host(host_side, destination.is_cpu(), copy);
    return;
  }
  wait_for_stream();
  copy();
  // The host has seen this copy end too, and that was no second wait.
  const std::scoped_lock lock(state().mutex);
  if (computes) learn(state().awaited, state().streams[current_stream]);
}

at::Tensor on_host(const at::Tensor& tensor, bool is_written) {
  if (tensor.is_cpu()) return tensor;
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  auto* begin = static_cast<std::byte*>(tensor.mutable_data_ptr());
  note_use(
      tensor.storage().data(), begin,
      begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()),
      is_written);
  return at::from_blob(begin, tensor.sizes(), tensor.strides(), at::dtype(tensor.scalar_type()));
}

std::vector<std::string> take_races() {
  const std::scoped_lock lock(state().mutex);
  return std::exchange(state().races, {});
}

}  // namespace muster::test::mock

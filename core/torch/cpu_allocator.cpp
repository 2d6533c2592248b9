#include "core/torch/cpu_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>

#include "base/memory.h"
#include "base/text.h"

namespace muster::core {
namespace {

/// Below this size, malloc reuses memory well by itself.
constexpr std::size_t kSmallestBlock = std::size_t{128} << 10;
constexpr std::uintptr_t kSmallestPage = 4096;

/// 32 sizes per power of two, so that tensors of nearly equal size share blocks.
std::size_t block_size(std::size_t bytes) {
  const std::size_t step = std::max(page_bytes(), std::bit_floor(bytes) / 32);
  return (bytes + step - 1) / step * step;
}

/// LibTorch's own error holds a stack dump. Its first words stay, because programs look for them.
void* allocate_plainly(std::size_t bytes) {
  try {
    return c10::alloc_cpu(bytes);
  } catch (const c10::Error&) {
    throw c10::OutOfMemoryError(fmt::format(
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate {} bytes ({}). "
        "Try a smaller batch, fewer ranks on this machine, or sharding or offloading the model",
        bytes, size_text(bytes)));
  }
}

class CachingAllocator final : public c10::Allocator {
 public:
  /// Never destroyed: static tensors are freed after any destructor of ours would have run.
  static CachingAllocator& instance() {
    static auto* const allocator = new CachingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (!is_wanted_) return earlier_->allocate(bytes);
    void* memory =
        bytes >= kSmallestBlock && bytes <= PTRDIFF_MAX ? take(block_size(bytes)) : nullptr;
    if (memory == nullptr) memory = allocate_plainly(bytes);
    return {memory, memory, &release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* destination, const void* source, std::size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

  // At the lowest priority, so that an allocator which the user installed with a higher one stays.
  void install() {
    const std::scoped_lock lock(mutex_);
    if (c10::GetCPUAllocator() != this) earlier_ = c10::GetCPUAllocator();
    is_wanted_ = true;
    c10::SetCPUAllocator(this);
  }

  void uninstall() {
    const std::scoped_lock lock(mutex_);
    is_wanted_ = false;
    step_aside();
  }

  void trim() {
    const std::scoped_lock lock(mutex_);
    evict_down_to(0);
    peak_bytes_ = used_bytes_;
  }

  std::size_t cached_bytes() {
    const std::scoped_lock lock(mutex_);
    return cached_bytes_;
  }

 private:
  /// Size, then the time of freeing.
  using Key = std::pair<std::size_t, std::uint64_t>;

  CachingAllocator() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    ::pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  /// Raw memory goes back to whichever allocator is installed, so this one stays, and passes
  /// requests on, until its last block has come back.
  void step_aside() {
    evict_down_to(0);
    peak_bytes_ = used_bytes_;
    if (used_.empty() && c10::GetCPUAllocator() == this) c10::SetCPUAllocator(earlier_);
  }

  static void release(void* memory) {
    const bool may_be_block = reinterpret_cast<std::uintptr_t>(memory) % kSmallestPage == 0;
    if (!may_be_block || !instance().keep(memory)) c10::free_cpu(memory);
  }

  void* take(std::size_t size) {
    const std::scoped_lock lock(mutex_);
    const std::size_t peak = std::max(peak_bytes_, used_bytes_ + size);
    void* block = nullptr;
    // The block of this size that was freed last is the likeliest to be in the processor's cache.
    if (const auto after = cached_.upper_bound({size, clock_});
        after != cached_.begin() && std::prev(after)->first.first == size) {
      block = uncache(std::prev(after)->first);
    } else {
      const std::size_t room = peak + (peak / 4) - used_bytes_ - size;
      if (cached_bytes_ > room) block = resize_similar(size);
      evict_down_to(room);
      if (block == nullptr) block = map_pages(size);
    }
    if (block == nullptr) {
      evict_down_to(0);
      return nullptr;
    }
    used_.emplace(block, size);
    used_bytes_ += size;
    peak_bytes_ = peak;
    return block;
  }

  /// Where each batch has another length, the blocks of the last are nearly right, and their pages
  /// need not be faulted in again. Null if there is none.
  void* resize_similar(std::size_t size) {
    auto found = cached_.lower_bound({size, 0});
    if (found == cached_.end() || found->first.first > size + (size / 2)) {
      if (found == cached_.begin() || std::prev(found)->first.first < size / 2) return nullptr;
      --found;
    }
    const Key key = found->first;
    void* const block = ::mremap(found->second, key.first, size, MREMAP_MAYMOVE);
    if (block == MAP_FAILED) return nullptr;
    uncache(key);
    return block;
  }

  bool keep(void* memory) {
    const std::scoped_lock lock(mutex_);
    const auto entry = used_.extract(memory);
    if (entry.empty()) return false;
    const std::size_t size = entry.mapped();
    cached_.emplace(Key{size, ++clock_}, memory);
    size_by_age_.emplace(clock_, size);
    used_bytes_ -= size;
    cached_bytes_ += size;
    if (!is_wanted_) step_aside();
    return true;
  }

  void* uncache(Key key) {
    size_by_age_.erase(key.second);
    cached_bytes_ -= key.first;
    return cached_.extract(key).mapped();
  }

  void evict_down_to(std::size_t bytes) {
    while (cached_bytes_ > bytes) {
      const auto [freed_at, size] = *size_by_age_.begin();
      ::munmap(uncache({size, freed_at}), size);
    }
  }

  std::atomic<bool> is_wanted_ = false;
  c10::Allocator* earlier_ = nullptr;
  std::mutex mutex_;
  std::unordered_map<void*, std::size_t> used_;
  std::map<Key, void*> cached_;
  std::map<std::uint64_t, std::size_t> size_by_age_;
  std::uint64_t clock_ = 0;
  std::size_t used_bytes_ = 0;
  std::size_t cached_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

}  // namespace

void use_caching_cpu_allocator() { CachingAllocator::instance().install(); }
void give_back_cpu_allocator() { CachingAllocator::instance().uninstall(); }
void trim_cpu_allocator() { CachingAllocator::instance().trim(); }
std::size_t cached_cpu_bytes() { return CachingAllocator::instance().cached_bytes(); }

}  // namespace muster::core

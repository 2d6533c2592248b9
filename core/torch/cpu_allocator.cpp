#include "core/torch/cpu_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "base/text.h"
#include "core/torch/page_arena.h"

namespace muster::core {
namespace {

/// Below this size, malloc reuses memory well by itself.
constexpr std::size_t kSmallestBlock = std::size_t{128} << 10;

/// LibTorch's own error holds a stack dump. Its first words stay, because programs look for them.
void* allocate_plainly(std::size_t bytes) {
  try {
    return c10::alloc_cpu(bytes);
  } catch (const c10::Error&) {
    throw c10::OutOfMemoryError(fmt::format(
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate {} bytes ({}). "
        "Try a smaller batch, fewer ranks on this machine, or sharding or offloading the model; "
        "`muster plan` finds settings that fit",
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
    void* memory = bytes >= kSmallestBlock ? take(bytes) : nullptr;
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
    forget_peak();
  }

  std::size_t cached_bytes() {
    const std::scoped_lock lock(mutex_);
    return arena_.idle_bytes();
  }

  void add_outside(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    outside_bytes_ += bytes;
    keep_within_bound();
  }

  void remove_outside(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    outside_bytes_ -= bytes;
  }

 private:
  CachingAllocator() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    ::pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  /// Raw memory goes back to whichever allocator is installed, so this one stays, and passes
  /// requests on, until its last block has come back.
  void step_aside() {
    forget_peak();
    if (used_.empty() && c10::GetCPUAllocator() == this) c10::SetCPUAllocator(earlier_);
  }

  static void release(void* memory) {
    instance().arena_.contains(memory) ? instance().keep(memory) : c10::free_cpu(memory);
  }

  void* take(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    void* block = arena_.take(bytes, max_held());
    if (block == nullptr) {
      arena_.keep_idle(0);
      block = arena_.take(bytes, max_held());
    }
    if (block == nullptr) return nullptr;
    used_.emplace(block, bytes);
    keep_within_bound();
    return block;
  }

  void keep(void* memory) {
    const std::scoped_lock lock(mutex_);
    arena_.give_back(memory, used_.extract(memory).mapped());
    if (!is_wanted_) step_aside();
  }

  /// By the arena, in use or idle.
  std::size_t max_held() const {
    return std::max(peak_bytes_ + (peak_bytes_ / kPeakPerSlack), outside_bytes_) - outside_bytes_;
  }

  void keep_within_bound() {
    peak_bytes_ = std::max(peak_bytes_, arena_.busy_bytes() + outside_bytes_);
    arena_.keep_idle(max_held() - arena_.busy_bytes());
  }

  void forget_peak() {
    arena_.keep_idle(0);
    peak_bytes_ = 0;
  }

  std::atomic<bool> is_wanted_ = false;
  c10::Allocator* earlier_ = nullptr;
  std::mutex mutex_;
  PageArena arena_;
  std::unordered_map<void*, std::size_t> used_;
  std::size_t outside_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

}  // namespace

void use_caching_cpu_allocator() { CachingAllocator::instance().install(); }
void give_back_cpu_allocator() { CachingAllocator::instance().uninstall(); }
void trim_cpu_allocator() { CachingAllocator::instance().trim(); }

std::shared_ptr<void> count_as_allocated(std::size_t bytes) {
  CachingAllocator::instance().add_outside(bytes);
  return {nullptr,
          [bytes](void* /*unused*/) { CachingAllocator::instance().remove_outside(bytes); }};
}

std::size_t cached_cpu_bytes() { return CachingAllocator::instance().cached_bytes(); }

}  // namespace muster::core

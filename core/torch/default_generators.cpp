#include "core/torch/default_generators.h"

#include <ATen/CPUGeneratorImpl.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "core/torch/interposed.h"

namespace muster::core {
namespace {

thread_local Generators* thread_generators = nullptr;

std::atomic<std::uint64_t> seedings_so_far = 0;
std::atomic<void (*)()> seeding_listener = nullptr;

const at::Generator& generator_of_process() {
  static auto* const get =
      original<const at::Generator&()>("_ZN2at6detail22getDefaultCPUGeneratorEv");
  return get();
}

}  // namespace

const at::Generator& Generators::for_cpu() {
  if (!cpu_.defined()) cpu_ = at::detail::createCPUGenerator(seed_);
  return cpu_;
}

const at::Generator& Generators::in_place_of(at::Generator usual) {
  at::Generator& own = gpus_[usual.device().index()];
  if (!own.defined()) {
    const std::scoped_lock lock(usual.mutex());
    own = usual.clone();
    own.set_current_seed(seed_);
  }
  return own;
}

GeneratorScope::GeneratorScope(Generators& generators)
    : outer_(std::exchange(thread_generators, &generators)) {}
GeneratorScope::~GeneratorScope() { thread_generators = outer_; }
bool GeneratorScope::is_open() { return thread_generators != nullptr; }

std::uint64_t seedings() { return seedings_so_far; }
void call_after_seeding(void (*listener)()) { seeding_listener = listener; }

}  // namespace muster::core

const at::Generator& at::detail::getDefaultCPUGenerator() {
  muster::core::Generators* const own = muster::core::thread_generators;
  return own != nullptr ? own->for_cpu() : muster::core::generator_of_process();
}

namespace at::cuda::detail {

// Only LibTorch's CUDA library calls it, so its header need not be there.
// NOLINTNEXTLINE(readability-identifier-naming,misc-use-internal-linkage)
const Generator& getDefaultCUDAGenerator(DeviceIndex index) {
  static auto* const get = muster::core::original<const Generator&(DeviceIndex)>(
      "_ZN2at4cuda6detail23getDefaultCUDAGeneratorEa");
  muster::core::Generators* const own = muster::core::thread_generators;
  return own != nullptr ? own->in_place_of(get(index)) : get(index);
}

}  // namespace at::cuda::detail

void at::CPUGeneratorImpl::set_current_seed(std::uint64_t seed) {
  static auto* const set = muster::core::original<void(CPUGeneratorImpl*, std::uint64_t)>(
      "_ZN2at16CPUGeneratorImpl16set_current_seedEm");
  set(this, seed);
  if (this != muster::core::generator_of_process().unsafeGetGeneratorImpl()) return;
  ++muster::core::seedings_so_far;
  if (auto* const listener = muster::core::seeding_listener.load()) listener();
}

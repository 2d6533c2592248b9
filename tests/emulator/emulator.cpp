// Runs kernels.cu on the CPU, so that its arithmetic and its launches are tested with no GPU. Each
// thread of a block is a coroutine, which runs until its next barrier.

#include <ucontext.h>
#include <algorithm>
#include <functional>
#include <map>
#include <span>

#include "core/kernels/gpu/launch.h"
#include "tests/emulator/cuda.h"

namespace muster {
namespace {

using Kernel = std::function<void(void**)>;

template <typename... Arguments>
Kernel unpacking(void (*kernel)(Arguments...)) {
  return [kernel](void** arguments) {
    std::apply(kernel, std::tuple{*static_cast<Arguments*>(*arguments++)...});
  };
}

const std::map<std::string, Kernel>& emulated_kernels() {
  using namespace test::cuda;
#define KERNEL(...)                       \
  {                                       \
    #__VA_ARGS__, unpacking(&__VA_ARGS__) \
  }
  static const std::map<std::string, Kernel> kernels = {
      KERNEL(score_rows<Float, 1>),
      KERNEL(score_rows<Float, 4>),
      KERNEL(score_rows<BFloat16, 1>),
      KERNEL(score_rows<BFloat16, 8>),
      KERNEL(score_rows<Half, 1>),
      KERNEL(score_rows<Half, 8>),
      KERNEL(widen_and_add<BFloat16, 2>),
      KERNEL(widen_and_add<Half, 2>),
      KERNEL(sum_columns<BFloat16, Float, 16, 16>),
      KERNEL(sum_columns<Half, Float, 16, 16>),
      KERNEL(sum_columns<Float, BFloat16, 4, 64>),
      KERNEL(sum_columns<Float, Half, 4, 64>),
      KERNEL(sum_columns<Float, Float, 4, 64>),
      KERNEL(layer_norm_backward<3>)};
#undef KERNEL
  return kernels;
}

constexpr std::size_t kStackBytes = 32 << 10;
constexpr std::size_t kMaxThreads = 1024;

struct Thread {
  ucontext_t context;
  std::array<std::byte, kStackBytes> stack;
  bool has_ended;
};

std::array<Thread, kMaxThreads> threads;
Thread* running = nullptr;
ucontext_t scheduler;
std::function<void()> body;

/// Odd blocks run their threads backwards, so that a missing barrier shows either way round.
void run_block() {
  using namespace test::cuda;
  const std::span block = std::span(threads).first(std::size_t{blockDim.x} * blockDim.y);
  for (Thread& thread : block) {
    getcontext(&thread.context);
    thread.context.uc_stack = {.ss_sp = thread.stack.data(), .ss_size = kStackBytes};
    thread.context.uc_link = &scheduler;
    thread.has_ended = false;
    makecontext(
        &thread.context,
        [] {
          body();
          running->has_ended = true;
        },
        0);
  }
  while (!block.front().has_ended) {
    for (unsigned turn = 0; turn < block.size(); ++turn) {
      const unsigned index = blockIdx.x % 2 == 0 ? turn : block.size() - 1 - turn;
      threadIdx = {index % blockDim.x, index / blockDim.x};
      running = &block[index];
      swapcontext(&scheduler, &running->context);
    }
    const auto ended = std::ranges::count_if(block, &Thread::has_ended);
    if (ended != 0 && ended != std::ssize(block)) {
      throw std::logic_error("threads missed a barrier");
    }
  }
}

}  // namespace

void test::cuda::wait_for_block() { swapcontext(&running->context, &scheduler); }

int core::gpu::multiprocessors_of(c10::Device /*gpu*/) { return 3; }

void core::gpu::launch_with(c10::Device /*gpu*/, const std::string& name, const Grid& grid,
                            void** arguments) {
  using namespace test::cuda;
  gridDim = {static_cast<unsigned>(grid.blocks[0]), static_cast<unsigned>(grid.blocks[1])};
  blockDim = {static_cast<unsigned>(grid.threads[0]), static_cast<unsigned>(grid.threads[1])};
  if (std::size_t{blockDim.x} * blockDim.y > kMaxThreads) throw std::length_error(name);
  body = [&kernel = emulated_kernels().at(name), arguments] { kernel(arguments); };
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
  }
}

}  // namespace muster

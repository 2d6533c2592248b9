// What a World takes of the process, and gives back.

#include <c10/core/CPUAllocator.h>
#include <muster/muster.h>

#include <csignal>

#include "tests/support/matchers.h"

namespace muster::test {
namespace {

/// What belongs to the whole process.
auto state_of_process() {
  struct sigaction action{};
  ::sigaction(SIGTERM, nullptr, &action);
  return std::tuple(c10::GetCPUAllocator(), action.sa_handler, at::get_num_threads(),
                    c10::Dispatcher::singleton().findSchemaOrThrow("aten::mm", "").dumpState());
}

void train_a_step(Accelerator& accelerator) {
  torch::nn::Linear model(300, 300);
  torch::optim::SGD sgd(model->parameters(), 0.1);
  Optimizer optimizer = accelerator.prepare(model, sgd);
  model(torch::ones({2, 300})).sum().backward();
  optimizer.step();
  accelerator.free_memory();
}

TEST(World, TakesNothingUnlessItIsAsked) {
  const auto before = state_of_process();
  Accelerator of_world(World::alone());
  train_a_step(of_world);
  EXPECT_EQ(state_of_process(), before);
}

TEST(World, GivesBackWhatItTookOnceTheLastHasGone) {
  const auto before = state_of_process();
  const WorldSettings settings = {{"cpu_allocator_cache", "true"}, {"cpu_matmul", "auto"}};
  torch::Tensor kept;
  {
    Accelerator first(World::alone(settings));
    {
      Accelerator second(World::alone(settings));
      train_a_step(second);
    }
    EXPECT_FALSE(first.preempted());
    const auto during = state_of_process();
    EXPECT_NE(std::get<0>(during), std::get<0>(before));
    EXPECT_NE(std::get<1>(during), std::get<1>(before));
    EXPECT_NE(std::get<3>(during), std::get<3>(before));
    kept = torch::ones({1 << 20});
  }
  EXPECT_EQ(kept.sum().item<float>(), 1 << 20);
  kept.reset();
  EXPECT_EQ(state_of_process(), before);
}

TEST(World, EachHearsOfAPreemptionOnce) {
  Accelerator first(World::alone());
  Accelerator second(World::alone());
  EXPECT_FALSE(first.preempted() || second.preempted());
  std::raise(SIGUSR1);
  EXPECT_TRUE(first.preempted());
  EXPECT_TRUE(second.preempted());
  EXPECT_FALSE(first.preempted() || Accelerator(World::alone()).preempted());
}

TEST(World, RefusesWhatItCannotUse) {
  EXPECT_THAT([] { World::alone({{"use_fspd", "true"}}); }, fails_with("'use_fspd'", "'use_fsdp'"));
  EXPECT_THAT([] { World::alone({{"mixed_precision", "fp4"}}); }, fails_with("fp4", "bf16"));
  EXPECT_THAT([] { World::alone({{"num_processes", "4"}}); }, fails_with("muster launch"));
  EXPECT_THAT([] { World::from_address({.rank = 2, .size = 2}); }, fails_with("rank 2 of 2"));
  EXPECT_THAT([] { World::from_address({.size = 2}); }, fails_with("port"));
  EXPECT_THAT([] { World::from_mpi(0); }, fails_with("MPI"));
}

}  // namespace
}  // namespace muster::test

#include <sys/utsname.h>

#include <cstring>

#include "base/heap.h"
#include "core/torch/cpu_allocator.h"
#include "runtime/optim/state/state_store.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

constexpr std::int64_t kMib = 1 << 20;

TEST(Heap, ReusesTheLowestRoomAndJoinsNeighbours) {
  Heap heap(64, 320);
  EXPECT_EQ(heap.take(1), 64U);
  EXPECT_EQ(heap.take(65), 128U);
  EXPECT_EQ(heap.take(0), 256U);
  EXPECT_EQ(heap.take(1), std::nullopt);
  heap.give_back(256, 0);
  heap.give_back(64, 1);
  EXPECT_EQ(heap.take(128), std::nullopt);
  heap.give_back(128, 65);
  EXPECT_EQ(heap.take(256), 64U);
}

TEST(CpuAllocator, KeepsFreedBlocksWithinItsBound) {
  core::use_caching_cpu_allocator();
  core::trim_cpu_allocator();
  // Fresh pages would be zeros.
  torch::empty({40 * kMib}, torch::kByte).fill_(7);
  EXPECT_EQ(torch::empty({(40 * kMib) - 5}, torch::kByte).min().item<int>(), 7);

  for (std::int64_t mib = 1; mib < 40; ++mib) torch::empty({mib * kMib}, torch::kByte);
  EXPECT_GT(core::cached_cpu_bytes(), 0U);
  EXPECT_LE(core::cached_cpu_bytes(), 50U * kMib);
  core::trim_cpu_allocator();
  EXPECT_EQ(core::cached_cpu_bytes(), 0U);
}

TEST(CpuAllocator, ThePagesOfManySmallBlocksServeALargeOne) {
  core::use_caching_cpu_allocator();
  core::trim_cpu_allocator();
  {
    std::vector<torch::Tensor> blocks;
    blocks.reserve(40);
    for (int i = 0; i < 40; ++i) blocks.push_back(torch::empty({kMib}, torch::kByte).fill_(7));
  }
  const torch::Tensor large = torch::empty({40 * kMib}, torch::kByte);
  EXPECT_EQ(large.min().item<int>(), 7);
  EXPECT_EQ(core::cached_cpu_bytes(), 0U);
}

TEST(CpuAllocator, ThePagesBetweenLiveBlocksServeALargeOne) {
  utsname system{};
  ::uname(&system);
  if (::strverscmp(system.release, "5.7") < 0) GTEST_SKIP() << "this Linux cannot move pages";
  core::use_caching_cpu_allocator();
  core::trim_cpu_allocator();
  std::vector<torch::Tensor> kept;
  {
    std::vector<torch::Tensor> freed;
    for (int i = 0; i < 8; ++i) {
      freed.push_back(torch::empty({16 * kMib}, torch::kByte).fill_(7));
      kept.push_back(torch::empty({kMib}, torch::kByte).fill_(i));
    }
  }
  const torch::Tensor large = torch::empty({80 * kMib}, torch::kByte);
  // The pages that a kept block lies on stay, and so does the slack.
  EXPECT_GE(large.eq(7).count_nonzero().item<std::int64_t>(), 70 * kMib);
  large.fill_(9);
  const torch::Tensor again = torch::empty({16 * kMib}, torch::kByte).fill_(8);
  EXPECT_EQ(large.min().item<int>(), 9);
  for (int i = 0; i < 8; ++i) EXPECT_TRUE(kept[i].eq(i).all().item<bool>());
}

TEST(StochasticRounding, KeepsDecaysThatRoundingToTheNearestWouldLose) {
  torch::Tensor values = torch::ones({10'000});
  for (std::uint32_t step = 0; step < 1000; ++step) {
    values = detail::round_to_bf16(values * 0.999, 0, step * 2654435761U).to(torch::kFloat);
  }
  EXPECT_NEAR(values.mean().item<double>(), std::pow(0.999, 1000), 0.002);
  const torch::Tensor special = torch::tensor({0.0F, -2.0F, INFINITY, NAN});
  EXPECT_TRUE(detail::round_to_bf16(special, 0, 1)
                  .to(torch::kFloat)
                  .allclose(special, 0, 0, /*equal_nan=*/true));
}

TEST(CpuAllocator, ARequestThatCannotBeMetIsLibTorchsUsualErrorAndLoosensNothing) {
  core::use_caching_cpu_allocator();
  core::trim_cpu_allocator();
  EXPECT_THROW(torch::empty({std::int64_t{1} << 60}, torch::kByte), c10::Error);
  for (std::int64_t mib = 1; mib <= 8; ++mib) torch::empty({mib * kMib}, torch::kByte);
  EXPECT_LE(core::cached_cpu_bytes(), 10U * kMib);
}

}  // namespace
}  // namespace muster::test

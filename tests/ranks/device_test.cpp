// What is true only of a job on a GPU, or on the mock of one.

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

using OnDevice = RankTest;

TEST_F(OnDevice, PrepareMovesWeightsBuffersAndBatches) {
  ASSERT_FALSE(device().is_cpu());
  nn::BatchNorm1d norm = init_empty_weights([] { return nn::BatchNorm1d(5000); });
  accelerator.prepare(norm);
  EXPECT_EQ(norm->weight.device(), device());
  EXPECT_EQ(norm->running_var.device(), device());
  EXPECT_TRUE(same(norm->weight * norm->running_var, torch::ones({5000})));
  auto loader = accelerator.prepare(torch::data::datasets::TensorDataset(torch::ones({12, 2})));
  EXPECT_EQ(loader.begin()->data.device(), device());
}

TEST_F(OnDevice, AModelThatTheUserHasMovedAlreadyIsPreparedAlike) {
  const auto eager = reference<Net>(rank);
  const auto empty = init_empty_weights([&] { return reference<Net>(); });
  accelerator.prepare(eager);
  accelerator.prepare(empty, {.weights = write_checkpoint(state_of(*seeded<Net>()))});
  expect_close(state_of(*eager), state_of(*seeded<Net>()), 0);
  expect_close(state_of(*empty), state_of(*seeded<Net>()), 0);
}

TEST_F(OnDevice, AnUnregisteredMemberOfAnEmptyModelCanBeSentThere) {
  const Tensor mask = init_empty_weights([] { return torch::ones({100, 100}).tril(); });
  EXPECT_EQ(mask.to(device()).device(), device());
}

TEST_F(OnDevice, ResultsAreWhereTheirInputsWere) {
  for (const c10::Device place : {device(), c10::Device(c10::kCPU)}) {
    const Tensor own = torch::tensor({rank}, place);
    EXPECT_EQ(accelerator.reduce(own).device(), place);
    EXPECT_EQ(accelerator.gather(own).device(), place);
    const c10::InferenceMode inference;
    EXPECT_TRUE(same(accelerator.gather(own), torch::arange(ranks)));
  }
}

TEST_F(OnDevice, TheMockNoticesWhatItIsThereFor) {
  if (device() != mock::kDevice) GTEST_SKIP() << "tests the mock";
  const Tensor tensor = torch::ones({3}, device());
  EXPECT_ANY_THROW(tensor + torch::ones({3}));
  {
    const c10::StreamGuard side(
        c10::impl::VirtualGuardImpl(device().type()).getStreamFromGlobalPool(device()));
    tensor.add_(1);
  }
  EXPECT_THAT(mock::take_races(), testing::Contains(mentions("wrote 12 bytes that stream 0")));
  tensor.set_data(torch::ones({3}, device()));
  EXPECT_THAT(mock::take_races(), testing::Contains(mentions("freed")));
}

}  // namespace
}  // namespace muster::test

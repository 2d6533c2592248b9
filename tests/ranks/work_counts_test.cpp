// What a training step would cost on a GPU, as the mock device counts it.

#include "tests/mock/counts.h"
#include "tests/ranks/toolkit.h"
#include "tests/ranks/tower.h"

namespace muster::test {
namespace {

struct StepCost {
  std::string name;
  /// Of the whole step.
  std::size_t host_waits;
  std::size_t collectives;
  std::size_t sent_bytes;
  /// Those of the forward and the backward pass that a plain model does not make. They are rank
  /// 0's, which has the shards of the norms to copy.
  std::size_t added_launches;
  /// Those of clipping and of the optimizer.
  std::size_t update_launches;

  friend std::ostream& operator<<(std::ostream& out, const StepCost& cost) {
    return out << cost.name;
  }
};

/// The parameter's name lists the settings. Clipping is by `norm`, by `value` or by the launcher's
/// `setting`, and `halved` gradients travel in bf16.
class OnDeviceStep : public RankTest, public testing::WithParamInterface<StepCost> {
 protected:
  static bool has(const char* word) { return GetParam().name.find(word) != std::string::npos; }

  void SetUp() override {
    if (device() != mock::kDevice || ranks != 2) GTEST_SKIP() << "counts two ranks on the mock";
    settings.use_fsdp = has("fsdp");
    settings.fsdp_min_num_params = Tower::kUnitParameters;
    settings.fsdp_offload_params = has("offload");
    settings.ddp_bucket_cap_mib = 0.04;
    settings.gradient_clipping = has("setting") ? 0.1 : 0;
    AcceleratorOptions options{.loss_scale = {.initial = 256}};
    if (has("bf16")) options.mixed_precision = MixedPrecision::kBf16;
    if (has("fp16")) options.mixed_precision = MixedPrecision::kFp16;
    if (has("halved")) options.gradient_reduce_dtype = torch::kBFloat16;
    accelerator = Accelerator(options);
  }

  void TearDown() override {
    accelerator.free_memory();
    RankTest::TearDown();
    settings = launched_with_;
  }

  /// Collectives are launched by another thread, so a barrier ends the count, and is left out.
  mock::Counts counts_of(const std::function<void()>& body) {
    accelerator.wait_for_everyone();
    mock::take_counts();
    accelerator.wait_for_everyone();
    const mock::Counts barrier = mock::take_counts();
    body();
    mock::Counts counts = mock::take_counts();
    accelerator.wait_for_everyone();
    const mock::Counts rest = mock::take_counts();
    counts.launches += rest.launches - barrier.launches;
    counts.collectives += rest.collectives - barrier.collectives;
    counts.sent_bytes += rest.sent_bytes - barrier.sent_bytes;
    return counts;
  }

  Settings& settings = detail::Job::of_this_process().settings;

 private:
  Settings launched_with_ = settings;
};

TEST_P(OnDeviceStep, HasItsPinnedCosts) {
  Twins<Tower> twins(accelerator,
                     optimizer_with<torch::optim::AdamW>(torch::optim::AdamWOptions(0.01)));
  const Tensor x = Tower::input(rank, 0);
  const auto passes = [&] {
    const Scope window = accelerator.accumulate(5);
    accelerator.backward(twins.model->loss(x));
  };
  const auto update = [&] {
    if (has("norm")) accelerator.clip_grad_norm_(twins.model->parameters(), 0.1);
    if (has("value")) accelerator.clip_grad_value_(twins.model->parameters(), 0.1);
    twins.step();
  };
  const auto step = [&] {
    passes();
    update();
  };
  step();
  step();
  const mock::Counts whole = counts_of(step);
  const mock::Counts first_part = counts_of(passes);
  const mock::Counts plain = counts_of([&] {
    const auto forward = [&] {
      const Scope as_if_prepared = accelerator.autocast();
      return twins.plain->loss(x);
    };
    forward().backward();
  });
  ASSERT_EQ(twins.optimizer.steps(), 3U);

  const StepCost& expected = GetParam();
  EXPECT_EQ(whole.host_waits, expected.host_waits);
  EXPECT_EQ(whole.collectives, expected.collectives);
  EXPECT_EQ(whole.sent_bytes, expected.sent_bytes);
  if (rank == 0) {
    EXPECT_EQ(first_part.launches - plain.launches, expected.added_launches);
  }
  EXPECT_EQ(whole.launches - first_part.launches, expected.update_launches);
  // The sums that make up DDP's fingerprint.
  EXPECT_EQ(whole.unoverlapped_bytes, has("ddp") ? 4'144U : 0U);
}

// The model has 135,424 bytes of weights in 25 tensors. The host must wait to learn whether an fp16
// step is skipped, and for the gradients of an optimizer on the CPU. The hosts meet before clipping
// and before the step, for gradients that the program may have changed. DDP's fingerprint takes six
// launches.
// clang-format off
const std::vector<StepCost> kStepCosts = {
    {"ddp",               0,  9, 135'680, 39,  3},
    {"ddp_norm",          0, 10, 135'680, 39, 18},
    {"ddp_value",         0, 10, 135'680, 39,  6},
    {"ddp_setting",       0,  9, 135'680, 39, 15},
    {"ddp_halved",        0,  9,  67'968, 47,  3},
    {"ddp_bf16_norm",     0, 10, 135'680, 39, 18},
    {"ddp_fp16",          1, 10, 135'688, 40, 12},
    {"ddp_fp16_setting",  1, 10, 135'688, 40, 17},
    {"ddp_fp16_value",    1, 11, 135'688, 40, 16},
    {"fsdp",              0, 17, 169'472, 41,  3},
    {"fsdp_norm",         0, 19, 169'480, 41, 18},
    {"fsdp_setting",      0, 18, 169'480, 41, 15},
    {"fsdp_halved",       0, 17, 135'616, 51,  3},
    {"fsdp_bf16_norm",    0, 25, 121'864, 43, 18},
    {"fsdp_bf16_halved",  0, 23,  88'000, 53,  3},
    {"fsdp_fp16_setting", 1, 25, 121'872, 44, 17},
    {"fsdp_offload_norm", 1, 19, 169'472, 46,  3},
    {"fsdp_offload_bf16", 1, 23, 121'856, 54,  1}};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, OnDeviceStep, testing::ValuesIn(kStepCosts),
                         [](const auto& test) { return test.param.name; });

using OnDeviceMock = RankTest;

TEST_F(OnDeviceMock, CountsWaitsAndLaunchesAsAGpuWould) {
  if (device() != mock::kDevice) GTEST_SKIP() << "tests the mock";
  const Tensor tensor = torch::ones({3}, device());
  const Tensor pinned = torch::ones({3}, torch::TensorOptions().pinned_memory(true));
  const auto waits_of = [&](const std::function<void()>& body) {
    tensor.add_(1);
    mock::take_counts();
    body();
    return mock::take_counts().host_waits;
  };
  EXPECT_EQ(waits_of([&] { tensor.sum(); }), 0U);
  EXPECT_EQ(waits_of([&] { tensor.copy_(pinned, /*non_blocking=*/true); }), 0U);
  EXPECT_EQ(waits_of([&] { tensor.sum().item<double>(); }), 1U);
  EXPECT_EQ(waits_of([&] { tensor.cpu(); }), 1U);
  EXPECT_EQ(waits_of([&] { tensor.nonzero(); }), 1U);
  EXPECT_EQ(waits_of([&] { tensor.copy_(torch::ones({3})); }), 1U);
  EXPECT_EQ(waits_of([&] { accelerator.reduce(tensor); }), ranks > 1 ? 1U : 0U);

  const Tensor other = torch::ones({3}, torch::device(device()).dtype(torch::kDouble));
  mock::take_counts();
  at::_foreach_mul_({tensor, tensor.narrow(0, 0, 1)}, 2);
  EXPECT_EQ(mock::take_counts().launches, 1U);
  at::_foreach_mul_({tensor, other}, 2);
  EXPECT_EQ(mock::take_counts().launches, 2U);
}

TEST_F(OnDeviceMock, NoticesAHostThatDoesNotWaitForItsCopies) {
  if (device() != mock::kDevice) GTEST_SKIP() << "tests the mock";
  const Tensor tensor = torch::ones({3}, device());
  const Tensor pinned = torch::zeros({3}, torch::TensorOptions().pinned_memory(true));
  pinned.copy_(tensor, /*non_blocking=*/true);
  EXPECT_TRUE(pinned.isnan().all().item<bool>());
  const Tensor arrived = tensor.cpu();
  EXPECT_TRUE(same(pinned, arrived));

  tensor.copy_(pinned, /*non_blocking=*/true);
  pinned.zero_();
  tensor.cpu();
  EXPECT_THAT(mock::take_races(), testing::Contains(mentions("the host wrote pinned memory")));
}

}  // namespace
}  // namespace muster::test

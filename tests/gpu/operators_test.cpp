// What needs CUDA itself: NVRTC, and the kernels in the place of LibTorch's.

#include "core/kernels/gpu/operators.h"

#include <c10/util/ScopeExit.h>
#include <muster/loss.h>

#include "core/kernels/gpu/nvrtc.h"
#include "core/torch/autocast.h"
#include "runtime/profile/device_activity.h"
#include "tests/gpu/on_gpu.h"
#include "tests/support/matchers.h"
#include "tests/support/plain_loss.h"

namespace muster::test {

std::optional<c10::Device> kernel_device() {
  return torch::cuda::is_available() ? std::optional(c10::Device(c10::kCUDA, 0)) : std::nullopt;
}

namespace {

using torch::Tensor;

TEST(Nvrtc, CompilesEachKernelForOldAndNewGpus) {
  for (const char* architecture : {"sm_75", "sm_90", "compute_90"}) {
    for (const char* name : {"score_rows<BFloat16, 8>", "widen_and_add<Half, 2>",
                             "sum_columns<Float, Half, 4, 64>", "layer_norm_backward<3>"}) {
      const auto [image, symbol] = core::gpu::compile_kernel(name, architecture);
      EXPECT_THAT(image, mentions(symbol));
    }
  }
  EXPECT_THAT([] { core::gpu::compile_kernel("absent", "sm_90"); }, fails_with("absent", "sm_90"));
}

TEST_F(OnGpu, AStepUnderAutocastRunsThemAndHasTheGradientsOfLibTorch) {
  const auto restore = c10::make_scope_exit([] { core::gpu::replace_kernels(false); });
  std::vector leaves = {random({2, 512, 512}), random({512}), random({512}),
                        random({512, 512}) / 16, random({512})};
  for (const Tensor& leaf : leaves) leaf.set_requires_grad(true);
  const Tensor slope = random({2, 512, 512});
  const auto step = [&](bool replaces) {
    core::gpu::replace_kernels(replaces);
    detail::DeviceActivity activity(c10::kCUDA);
    Tensor output;
    {
      const core::AutocastScope autocast(c10::kCUDA, torch::kBFloat16);
      output = leaves[0] + torch::linear(torch::layer_norm(leaves[0], {512}, leaves[1], leaves[2]),
                                         leaves[3], leaves[4]);
    }
    const std::vector<Tensor> gradients = torch::autograd::grad({output}, leaves, {slope});
    std::string kernels;
    for (const core::Span& span : activity.stop()) kernels += span.name + '\n';
    return std::pair(gradients, kernels);
  };
  const auto [actual, kernels] = step(true);
  const auto [expected, stock_kernels] = step(false);
  EXPECT_THAT(kernels, mentions("widen_and_add", "sum_columns<BFloat16", "layer_norm_backward<3>"));
  EXPECT_THAT(stock_kernels, testing::Not(mentions("widen_and_add")));
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    const at::ScalarType dtype = i < 3 ? torch::kFloat : torch::kBFloat16;
    EXPECT_TRUE(is_near(actual[i], exact(expected[i]), rounding_of(dtype))) << "gradient " << i;
  }
}

TEST_F(OnGpu, TheLossOfSeveralChunksIsThePlainOne) {
  const auto restore = c10::make_scope_exit([] { core::gpu::replace_kernels(false); });
  constexpr std::int64_t kRows = 6000;
  constexpr std::int64_t kClasses = 50'257;
  const std::vector given = {random({kRows, 32}), random({kClasses, 32}) / 4, random({kClasses})};
  const Tensor labels = torch::randint(kClasses, {kRows}, torch::kLong).cuda();
  labels.slice(0, 0, kRows, 5).fill_(-100);
  const auto results_of = [&](decltype(&plain_loss) function, at::ScalarType dtype,
                              std::optional<at::ScalarType> products) {
    std::vector<Tensor> leaves;
    leaves.reserve(given.size());
    for (const Tensor& tensor : given) leaves.push_back(tensor.to(dtype).detach().requires_grad_());
    Tensor loss;
    {
      const core::AutocastScope autocast(c10::kCUDA, products);
      loss = function(leaves[0], leaves[1], labels, {.bias = leaves[2], .label_smoothing = 0.1});
    }
    std::vector<Tensor> results = torch::autograd::grad({loss * 0x1p16}, leaves);
    results.push_back(loss.detach());
    return results;
  };
  const std::vector<Tensor> expected = results_of(plain_loss, torch::kDouble, std::nullopt);
  core::gpu::replace_kernels(true);
  for (const at::ScalarType dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf}) {
    // That of float32 is for sums of so many terms, as on the CPU.
    const double tolerance = dtype == torch::kFloat ? 2e-5 : 4 * rounding_of(dtype);
    const std::vector<Tensor> actual =
        results_of(linear_cross_entropy, torch::kFloat,
                   dtype == torch::kFloat ? std::nullopt : std::optional(dtype));
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(is_near(actual[i], expected[i].cpu(), tolerance)) << dtype << ", result " << i;
    }
  }
}

}  // namespace
}  // namespace muster::test

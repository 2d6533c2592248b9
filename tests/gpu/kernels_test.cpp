// Muster's CUDA kernels, against the CPU's in float64.

#include "core/kernels/gpu/kernels.h"

#include <muster/loss.h>

#include "core/kernels/gpu/nvrtc.h"
#include "core/torch/autocast.h"
#include "runtime/profile/device_activity.h"
#include "tests/support/matchers.h"
#include "tests/support/plain_loss.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

using torch::Tensor;

constexpr std::array kHalfTypes = {torch::kBFloat16, torch::kHalf};

TEST(Nvrtc, CompilesEachKernelForOldAndNewGpus) {
  for (const char* architecture : {"sm_75", "sm_90", "compute_90"}) {
    for (const char* name : {"score_rows<BFloat16, 8>", "widen_and_add<Half, 2>",
                             "sum_columns<Float, Half, 4, 64>", "layer_norm_backward<4>"}) {
      const auto [image, symbol] = core::gpu::compile_kernel(name, architecture);
      EXPECT_THAT(image, mentions(symbol));
    }
  }
  EXPECT_THAT([] { core::gpu::compile_kernel("absent", "sm_90"); }, fails_with("absent", "sm_90"));
}

class OnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!torch::cuda::is_available()) GTEST_SKIP() << "there is no GPU";
    torch::manual_seed(0);
    core::gpu::replace_kernels(true);
  }
  void TearDown() override { core::gpu::replace_kernels(false); }

  static Tensor random(at::IntArrayRef shape, at::ScalarType dtype = torch::kFloat) {
    return torch::randn(shape).to(torch::kCUDA, dtype);
  }
  static Tensor exact(const Tensor& tensor) { return tensor.cpu().to(torch::kDouble); }

  /// `tolerance` is a share of the largest element.
  static testing::AssertionResult is_near(const Tensor& actual, const Tensor& expected,
                                          double tolerance) {
    return close(exact(actual), expected, tolerance * expected.abs().max().item<double>());
  }

  static double rounding_of(at::ScalarType dtype) {
    if (dtype == torch::kFloat) return 2e-6;
    return dtype == torch::kHalf ? 0x1p-10 : 0x1p-7;
  }
};

TEST_F(OnGpu, AStepUnderAutocastRunsThem) {
  const Tensor input = random({2, 512, 256}).requires_grad_();
  torch::nn::LayerNorm norm(std::vector<std::int64_t>{256});
  torch::nn::Linear linear(256, 256);
  norm->to(torch::kCUDA);
  linear->to(torch::kCUDA);
  const auto kernels_of_step = [&] {
    detail::DeviceActivity activity(c10::kCUDA);
    Tensor loss;
    {
      const core::AutocastScope autocast(c10::kCUDA, torch::kBFloat16);
      loss = linear_cross_entropy(input + linear(norm(input)), linear->weight,
                                  torch::randint(256, {2, 512}, torch::kLong).cuda());
    }
    loss.backward();
    std::string names;
    for (const core::Span& span : activity.stop()) names += span.name + '\n';
    return names;
  };
  EXPECT_THAT(kernels_of_step(), mentions("score_rows", "widen_and_add", "sum_columns<BFloat16",
                                          "layer_norm_backward<"));
  core::gpu::replace_kernels(false);
  EXPECT_THAT(kernels_of_step(), testing::Not(mentions("widen_and_add")));
}

TEST_F(OnGpu, WideningAndAddingGiveTheBitsOfTheCpu) {
  for (const at::ScalarType dtype : kHalfTypes) {
    const Tensor all_wide = random({1025, 520});
    const Tensor all_half = random({1025, 520}, dtype);
    all_half[0].slice(0, 0, 3).copy_(torch::tensor({-0.0F, INFINITY, 1e-7F}));
    const std::vector<std::function<Tensor(const Tensor&)>> views = {
        [](const Tensor& all) { return all; },
        [](const Tensor& all) { return all.t(); },
        [](const Tensor& all) { return all.slice(1, 8); },
        [](const Tensor& all) { return all.flatten().slice(0, 1, -7); },
        [](const Tensor& all) { return all.flatten().slice(0, 0, -1); },
        [](const Tensor& all) { return at::_neg_view(all); }};
    for (const auto& view : views) {
      const Tensor wide = view(all_wide);
      const Tensor half = view(all_half);
      EXPECT_TRUE(half.to(torch::kFloat).cpu().equal(half.cpu().to(torch::kFloat)));
      EXPECT_TRUE((wide + half).cpu().equal(wide.cpu() + half.cpu()));
      EXPECT_TRUE((half + wide).cpu().equal(wide.cpu() + half.cpu()));
      EXPECT_TRUE(wide.add(half, 2).cpu().equal(wide.cpu().add(half.cpu(), 2)));
      EXPECT_TRUE((wide + half[0]).cpu().equal(wide.cpu() + half[0].cpu()));
    }
  }
}

TEST_F(OnGpu, SumsOverRowsAreRoundedOnce) {
  using Shape = std::vector<std::int64_t>;
  for (const at::ScalarType dtype : kHalfTypes) {
    for (const Shape& shape : {Shape{2049, 136}, Shape{3, 101, 3072}, Shape{257, 20'000},
                               Shape{4096, 132}, Shape{8, 40'000}}) {
      const Tensor values = random(shape, dtype);
      for (const Shape& dims : {Shape{0}, Shape{0, 1}, Shape{1}, Shape{}}) {
        for (const bool keepdim : {false, true}) {
          const Tensor sums = values.sum(dims, keepdim);
          EXPECT_EQ(sums.scalar_type(), dtype);
          EXPECT_TRUE(is_near(sums, exact(values).sum(dims, keepdim), rounding_of(dtype)))
              << values.sizes() << " over " << at::IntArrayRef(dims);
          EXPECT_TRUE(sums.equal(values.sum(dims, keepdim)));
        }
      }
    }
  }
}

TEST_F(OnGpu, LayerNormHasTheGradientsOfFloat64) {
  for (const auto& [rows, columns] : std::vector<std::array<std::int64_t, 2>>{
           {8192, 768}, {2052, 132}, {68, 4096}, {1001, 300}, {64, 4100}, {2048, 130}}) {
    for (const bool has_bias : {true, false}) {
      const std::vector given = {random({rows, columns}) + 3, random({columns}), random({columns})};
      const Tensor slope = random({rows, columns});
      const auto gradients = [&](const std::function<Tensor(const Tensor&)>& convert) {
        std::vector<Tensor> leaves;
        for (const Tensor& tensor : std::span(given).first(has_bias ? 3 : 2)) {
          leaves.push_back(convert(tensor).requires_grad_());
        }
        const Tensor output = torch::layer_norm(leaves[0], given[1].sizes(), leaves[1],
                                                has_bias ? leaves[2] : Tensor());
        return torch::autograd::grad({output}, leaves, {convert(slope)});
      };
      const std::vector<Tensor> actual = gradients(&Tensor::detach);
      const std::vector<Tensor> expected = gradients(&exact);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        EXPECT_TRUE(is_near(actual[i], expected[i], rounding_of(torch::kFloat)))
            << slope.sizes() << ", gradient " << i;
      }
    }
  }
}

TEST_F(OnGpu, RowsAreScoredAsInFloat64) {
  for (const at::ScalarType dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf}) {
    for (const auto& [classes, stride] : std::vector<std::array<std::int64_t, 2>>{
             {50'257, 50'304}, {50'257, 50'257}, {256, 256}, {5, 8}}) {
      for (const float smoothing : {0.0F, 0.1F}) {
        SCOPED_TRACE(testing::Message() << dtype << ", " << classes << ", " << smoothing);
        const Tensor padded = 4 * random({9, stride}, dtype);
        const Tensor padding = padded.slice(1, classes).clone();
        const Tensor logits = padded.slice(1, 0, classes);
        const Tensor labels = torch::randint(2, classes, {9}, torch::kLong);
        labels[0] = classes - 1;
        if (smoothing == 0) logits.slice(1, 0, 2).fill_(-INFINITY);
        const Tensor factors = random({9});
        const Tensor leaf = exact(logits).requires_grad_();
        const Tensor losses =
            torch::cross_entropy_loss(leaf, labels, {}, at::Reduction::None, -100, smoothing);
        losses.backward(exact(factors));

        const double rounding = rounding_of(torch::kFloat);
        EXPECT_TRUE(is_near(core::gpu::score_rows(logits, labels.cuda(), {}, smoothing),
                            losses.detach(), rounding));
        EXPECT_TRUE(exact(logits).equal(leaf));
        EXPECT_TRUE(is_near(core::gpu::score_rows(logits, labels.cuda(), factors, smoothing),
                            losses.detach(), rounding));
        EXPECT_TRUE(is_near(logits, leaf.grad(), rounding_of(dtype)));
        EXPECT_TRUE(padded.slice(1, classes).equal(padding));
      }
    }
  }
}

TEST_F(OnGpu, TheLossOfSeveralChunksIsThePlainOne) {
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
  for (const at::ScalarType dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf}) {
    const std::vector<Tensor> actual =
        results_of(linear_cross_entropy, torch::kFloat,
                   dtype == torch::kFloat ? std::nullopt : std::optional(dtype));
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(is_near(actual[i], expected[i].cpu(), 4 * rounding_of(dtype)))
          << dtype << ", result " << i;
    }
  }
}

}  // namespace
}  // namespace muster::test

#include <muster/loss.h>

#include "core/kernels/cpu_kernels.h"
#include "core/torch/autocast.h"
#include "tests/support/matchers.h"
#include "tests/support/plain_loss.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

using torch::Tensor;
using LossFunction = decltype(&linear_cross_entropy);

struct LossCase {
  LossCase(at::IntArrayRef rows, std::int64_t classes) {
    torch::manual_seed(0);
    std::vector<std::int64_t> shape = rows.vec();
    shape.push_back(6);
    tensors = {torch::randn(shape), torch::randn({classes, 6}), torch::randn({classes})};
    labels = torch::randint(classes, rows).masked_fill(torch::rand(rows).lt(0.2), -100);
  }

  /// The loss, and the gradients of a multiple of it.
  std::vector<Tensor> run(LossFunction function, at::ScalarType dtype, double factor = 3) const {
    std::vector<Tensor> leaves;
    leaves.reserve(tensors.size());
    for (const Tensor& tensor : tensors) {
      leaves.push_back(tensor.to(dtype).detach().requires_grad_());
    }
    LinearCrossEntropyOptions with_bias = options;
    with_bias.bias = leaves[2];
    const Tensor loss = function(leaves[0], leaves[1], labels, with_bias);
    const core::AutocastScope backward(c10::kCPU, std::nullopt);
    const Tensor weights = torch::arange(loss.numel()).view(loss.sizes()).remainder(3) + 1;
    std::vector<Tensor> all = torch::autograd::grad({(loss * weights).sum() * factor}, leaves);
    all.insert(all.begin(), loss.detach());
    return all;
  }

  std::vector<Tensor> tensors;
  Tensor labels;
  LinearCrossEntropyOptions options;
};

/// `tolerance` is a share of each tensor's largest element.
void expect_alike(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected,
                  double tolerance) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(close(actual[i].to(expected[i].scalar_type()), expected[i],
                      tolerance * expected[i].abs().max().item<double>()))
        << "result " << i;
  }
}

TEST(LinearCrossEntropy, ATiedHeadsLateGradientIsRightInEachPassOverAKeptGraph) {
  torch::manual_seed(0);
  const Tensor table = (torch::randn({5000, 64}) / 8).requires_grad_();
  const Tensor ids = torch::randint(5000, {9});
  const auto gradients_by = [&](LossFunction function, bool starts_with_table) {
    const Tensor states = torch::embedding(table, ids).tanh();
    const Tensor loss = function(states, table, ids.flip(0), {});
    const auto gradient = [&](const Tensor& of, double factor) {
      return torch::autograd::grad({loss * factor}, {of}, {}, /*retain_graph=*/true).front();
    };
    return std::vector{gradient(starts_with_table ? table : states, 2), gradient(table, 3)};
  };
  for (const bool starts_with_table : {true, false}) {
    expect_alike(gradients_by(linear_cross_entropy, starts_with_table),
                 gradients_by(plain_loss, starts_with_table), 1e-5);
  }
}

TEST(LinearCrossEntropy, IsThePlainLossOfFloat64WithEveryOption) {
  LossCase test({3, 7}, 101);
  for (const auto reduction : {LossReduction::kMean, LossReduction::kSum, LossReduction::kNone}) {
    for (const double smoothing : {0.0, 0.1, 1.0}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(reduction) << ", " << smoothing);
      test.options = {.label_smoothing = smoothing, .reduction = reduction};
      for (const double factor : {1, 3}) {
        const std::vector<Tensor> exact = test.run(plain_loss, torch::kDouble, factor);
        expect_alike(test.run(linear_cross_entropy, torch::kFloat, factor), exact, 2e-6);
        expect_alike(test.run(linear_cross_entropy, torch::kDouble, factor), exact, 1e-13);
      }
    }
  }
  test.labels = test.labels.clamp_min(0);
  test.options = {.ignore_index = 0};
  expect_alike(test.run(linear_cross_entropy, torch::kFloat), test.run(plain_loss, torch::kDouble),
               2e-6);
}

TEST(LinearCrossEntropy, AddsUpSeveralChunks) {
  LossCase test({350}, 140'001);
  test.options.label_smoothing = 0.1;
  expect_alike(test.run(linear_cross_entropy, torch::kFloat), test.run(plain_loss, torch::kDouble),
               2e-5);
}

TEST(LinearCrossEntropy, AddsUpSeveralChunksOfHalves) {
  const LossCase test({200}, 140'001);
  const std::vector<Tensor> exact = test.run(plain_loss, torch::kFloat, 0x1p12);
  // LibTorch's own products of fp16 or bf16 would take a minute.
  core::choose_cpu_kernels(CpuMatmul::kAuto);
  for (const at::ScalarType dtype : {torch::kBFloat16, torch::kHalf}) {
    const core::AutocastScope autocast(c10::kCPU, dtype);
    expect_alike(test.run(linear_cross_entropy, torch::kFloat, 0x1p12), exact,
                 dtype == torch::kHalf ? 0x1p-8 : 0x1p-5);
  }
  core::choose_cpu_kernels(CpuMatmul::kLibtorch);
}

TEST(LinearCrossEntropy, FollowsAutocastAndSumsInFloat32) {
  const LossCase test({40}, 1000);
  const std::vector<Tensor> unrounded = test.run(plain_loss, torch::kFloat);
  for (const at::ScalarType dtype : {torch::kBFloat16, torch::kHalf}) {
    const core::AutocastScope autocast(c10::kCPU, dtype);
    const std::vector<Tensor> actual = test.run(linear_cross_entropy, torch::kFloat);
    const std::vector<Tensor> expected = test.run(plain_loss, torch::kFloat);
    EXPECT_TRUE(close(actual[0], expected[0], 2e-6));
    EXPECT_FALSE(close(actual[0], unrounded[0], 2e-5));
    expect_alike(actual, expected, dtype == torch::kHalf ? 0x1p-9 : 0x1p-6);
  }
}

TEST(LinearCrossEntropy, KeepsTheSmallGradientsThatALossScaleSavesInFp16) {
  LossCase test({400}, 3000);
  test.tensors[2].slice(0, 0, 10).fill_(-9);
  test.labels = test.labels.clamp_min(10);
  const Tensor exact = test.run(plain_loss, torch::kFloat, 0x1p16)[3].slice(0, 0, 10);
  const core::AutocastScope autocast(c10::kCPU, torch::kHalf);
  const Tensor actual = test.run(linear_cross_entropy, torch::kFloat, 0x1p16)[3].slice(0, 0, 10);
  EXPECT_TRUE(close(actual / exact, torch::ones({10}), 0.05));
}

TEST(LinearCrossEntropy, ServesTiedAndFrozenWeightsAndARetainedGraph) {
  const Tensor ids = torch::arange(12).view({2, 6});
  const auto gradients = [&](LossFunction function) {
    torch::manual_seed(0);
    const Tensor table = torch::randn({13, 4}).requires_grad_();
    const Tensor tied = function(torch::embedding(table, ids).tanh(), table, ids + 1, {});
    (2 * tied).backward({}, /*retain_graph=*/true);
    const Tensor first = table.grad().clone();
    tied.backward();
    function(torch::embedding(table, ids), table.detach(), ids, {}).backward();
    function(torch::ones({2, 6, 4}), table, ids, {}).backward();
    return std::vector{first, table.grad()};
  };
  expect_alike(gradients(linear_cross_entropy), gradients(plain_loss), 2e-6);
}

TEST(LinearCrossEntropy, GivesNoGradientWhereNoLabelCounts) {
  for (const std::int64_t rows : {0, 5}) {
    LossCase test({rows}, 11);
    test.labels.fill_(-100);
    const std::vector<Tensor> results = test.run(linear_cross_entropy, torch::kFloat);
    EXPECT_TRUE(results[0].isnan().item<bool>());
    for (std::size_t i = 0; i < 3; ++i) {
      EXPECT_TRUE(same(results[i + 1], torch::zeros_like(test.tensors[i])));
    }
  }
}

TEST(LinearCrossEntropy, KeepsLargeLogitsFiniteAndNonNumbersVisible) {
  LossCase test({9}, 50);
  test.tensors[0] *= 1000;
  expect_alike(test.run(linear_cross_entropy, torch::kFloat), test.run(plain_loss, torch::kDouble),
               2e-6);
  test.tensors[1][7][0] = std::nanf("");
  EXPECT_TRUE(test.run(linear_cross_entropy, torch::kFloat)[0].isnan().item<bool>());
}

TEST(LinearCrossEntropy, NamesWhatIsWrong) {
  const Tensor input = torch::ones({3, 4}).requires_grad_();
  const Tensor weight = torch::ones({5, 4});
  const Tensor labels = torch::tensor({0, 1, 4});
  const auto loss = linear_cross_entropy;
  EXPECT_THAT([&] { loss(input, weight, labels + 1, {}); }, fails_with("label 5", "from 0 to 4"));
  EXPECT_THAT([&] { loss(input, weight, labels - 1, {}); }, fails_with("label -1", "-100"));
  EXPECT_THAT([&] { loss(input, weight.t(), labels, {}); },
              fails_with("[4, 5]", "[classes, width]"));
  EXPECT_THAT([&] { loss(input, weight, labels.slice(0, 1), {}); }, fails_with("int64 [2]"));
  EXPECT_THAT([&] { loss(input, weight, labels.to(torch::kInt), {}); }, fails_with("int32"));
  EXPECT_THAT([&] { loss(input, weight.to(torch::kDouble), labels, {}); }, fails_with("convert"));
  EXPECT_THAT([&] { loss(input, weight, labels, {.bias = labels}); }, fails_with("a bias"));
  EXPECT_THAT([&] { loss(input, weight, labels, {.label_smoothing = 2}); }, fails_with("0 to 1"));
  EXPECT_THAT(
      [&] {
        torch::autograd::grad({loss(input, weight, labels, {})}, {input}, {}, true,
                              /*create_graph=*/true);
      },
      fails_with("second derivative"));
  const Tensor stale = loss(input, weight, labels, {});
  weight.add_(1);
  EXPECT_THROW(stale.backward(), c10::Error);
}

}  // namespace
}  // namespace muster::test

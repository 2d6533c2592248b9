#include "core/torch/cpu_matmul.h"

#include <c10/util/ScopeExit.h>

#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

auto with_matmul(CpuMatmul choice) {
  core::choose_cpu_matmul(choice);
  return c10::make_scope_exit([] { core::choose_cpu_matmul(CpuMatmul::kLibtorch); });
}

class OnednnMatmul : public testing::Test {
  void SetUp() override {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx512bw")) GTEST_SKIP() << "the processor has no AVX-512";
#endif
  }
};

/// Small whole numbers, whose products and sums are exact in any order.
torch::Tensor whole_numbers(at::IntArrayRef shape) {
  return torch::randint(-4, 5, shape).to(torch::kFloat);
}

/// By rows, by columns, as part of a wider one, and one row repeated.
std::vector<torch::Tensor> in_each_layout(std::int64_t rows, std::int64_t columns) {
  return {whole_numbers({rows, columns}), whole_numbers({columns, rows}).t(),
          whole_numbers({rows, columns + 3}).narrow(1, 2, columns),
          whole_numbers({rows + 1, columns}).narrow(0, 1, rows),
          whole_numbers({1, columns}).expand({rows, columns})};
}

TEST_F(OnednnMatmul, GivesTheProductsOfFloat64InEveryLayout) {
  const auto restore = with_matmul(CpuMatmul::kOnednn);
  for (const torch::Tensor& left : in_each_layout(257, 300)) {
    for (const torch::Tensor& right : in_each_layout(300, 259)) {
      const torch::Tensor exact =
          left.to(torch::kDouble).mm(right.to(torch::kDouble)).to(torch::kFloat);
      EXPECT_TRUE(same(left.mm(right), exact));
      for (const torch::Tensor& bias :
           {whole_numbers({259}), whole_numbers({257, 1}), whole_numbers({257, 259})}) {
        EXPECT_TRUE(same(torch::addmm(bias, left, right), exact + bias));
        EXPECT_TRUE(same(torch::addmm(bias, left, right, 2, 3), (3 * exact) + (2 * bias)));
      }
    }
  }
  const torch::Tensor batch = whole_numbers({5, 200, 130});
  for (const torch::Tensor& right :
       {batch.mT(), batch.mT().contiguous(), batch[0].t().expand({5, -1, -1})}) {
    EXPECT_TRUE(same(batch.bmm(right),
                     batch.to(torch::kDouble).bmm(right.to(torch::kDouble)).to(torch::kFloat)));
  }
}

TEST_F(OnednnMatmul, ReachesTheLayersOfAModelAndTheirGradients) {
  torch::manual_seed(0);
  torch::nn::Linear layer(1024, 300);
  const torch::Tensor rows = torch::randn({1024, 1024});
  const auto results = [&](CpuMatmul choice) {
    const auto restore = with_matmul(choice);
    const torch::Tensor output = layer(rows);
    return std::pair(output.detach(),
                     torch::autograd::grad({output}, {layer->weight},
                                           {rows.narrow(1, 0, 300).contiguous() / 32})[0]);
  };
  const auto [output, gradient] = results(CpuMatmul::kOnednn);
  const auto [plain_output, plain_gradient] = results(CpuMatmul::kLibtorch);
  EXPECT_TRUE(close(output, plain_output, 1e-5));
  EXPECT_TRUE(close(gradient / 32, plain_gradient / 32, 1e-5));
  // The two libraries add in different orders, which shows that the other one did the work.
  EXPECT_FALSE(same(output, plain_output));
  EXPECT_FALSE(same(gradient, plain_gradient));
}

TEST_F(OnednnMatmul, LeavesMistakesAndNonNumbersAsTheyWere) {
  const auto restore = with_matmul(CpuMatmul::kOnednn);
  const torch::Tensor square = torch::ones({300, 300});
  EXPECT_THROW(square.mm(torch::ones({301, 300})), c10::Error);
  EXPECT_THROW(square.mm(square.to(torch::kDouble)), c10::Error);
  EXPECT_THROW(torch::addmm(torch::ones({7}), square, square), c10::Error);
  const torch::Tensor spoilt = square.clone();
  spoilt[0][0] = std::nanf("");
  EXPECT_EQ(spoilt.mm(square).isnan().sum().item<int>(), 300);
}

}  // namespace
}  // namespace muster::test

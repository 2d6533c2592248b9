#include "core/kernels/cpu_kernels.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include "core/kernels/gemm.h"
#include "core/torch/autocast.h"
#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

using core::Gemm;
using torch::Tensor;

/// The kernels that are chosen for it run on any processor.
constexpr core::Processor kZen3{.is_amd = true, .has_avx2 = true};

auto with_matmul(CpuMatmul choice) {
  core::choose_cpu_kernels(choice, kZen3);
  return c10::make_scope_exit([] { core::choose_cpu_kernels(CpuMatmul::kLibtorch); });
}

class OnednnMatmul : public testing::Test {
  void SetUp() override {
    if (!core::is_available(Gemm::kOnednn)) GTEST_SKIP() << "the processor has no AVX-512";
  }
};

/// Small whole numbers, whose products and sums are exact in any order.
Tensor whole_numbers(at::IntArrayRef shape) {
  return torch::randint(-4, 5, shape).to(torch::kFloat);
}

/// By rows, by columns, as part of a wider one, and one row repeated.
std::vector<Tensor> in_each_layout(std::int64_t rows, std::int64_t columns) {
  return {whole_numbers({rows, columns}), whole_numbers({columns, rows}).t(),
          whole_numbers({rows, columns + 3}).narrow(1, 2, columns),
          whole_numbers({rows + 1, columns}).narrow(0, 1, rows),
          whole_numbers({1, columns}).expand({rows, columns})};
}

void expect_exact_in_every_layout(std::int64_t rows, std::int64_t inner, std::int64_t columns) {
  for (const Tensor& left : in_each_layout(rows, inner)) {
    for (const Tensor& right : in_each_layout(inner, columns)) {
      const Tensor exact = left.to(torch::kDouble).mm(right.to(torch::kDouble)).to(torch::kFloat);
      EXPECT_TRUE(same(left.mm(right), exact));
      for (const Tensor& bias :
           {whole_numbers({columns}), whole_numbers({rows, 1}), whole_numbers({rows, columns})}) {
        EXPECT_TRUE(same(torch::addmm(bias, left, right), exact + bias));
        EXPECT_TRUE(same(torch::addmm(bias, left, right, 2, 3), (3 * exact) + (2 * bias)));
      }
      EXPECT_TRUE(same(exact.clone().addmm_(left, right, 2, 3), 5 * exact));
    }
  }
}

TEST(GemmRule, FollowsTheShapeAndTheProcessor) {
  constexpr core::Processor kZen4{.is_amd = true, .has_avx2 = true, .has_avx512 = true};
  constexpr core::Processor kIceLake{.has_avx2 = true, .has_avx512 = true};
  constexpr core::GemmShape kLogits{256, 768, 50257};
  EXPECT_EQ(core::fastest_gemm(kLogits, kZen3, 1), Gemm::kBlasInPanels);
  EXPECT_EQ(core::fastest_gemm(kLogits, kZen3, 64), Gemm::kBlas);
  EXPECT_EQ(core::fastest_gemm(kLogits, kZen4, 1), Gemm::kOnednn);
  EXPECT_EQ(core::fastest_gemm({256, 50257, 768}, kZen4, 1), Gemm::kOnednnInPanels);
  EXPECT_EQ(core::fastest_gemm({256, 50257, 768, 1, false}, kZen4, 1), Gemm::kOnednn);
  EXPECT_EQ(core::fastest_gemm(kLogits, kIceLake, 1), Gemm::kBlas);
  EXPECT_EQ(core::fastest_gemm({256, 3072, 768}, kZen3, 1), Gemm::kBlas);
  EXPECT_EQ(core::fastest_gemm({1, 768, 50257}, kZen4, 1), Gemm::kBlas);
  EXPECT_EQ(core::fastest_gemm({64, 64, 64}, kZen4, 1), Gemm::kBlas);
  EXPECT_EQ(core::fastest_gemm({64, 64, 64, 64}, kZen4, 1), Gemm::kOnednn);
}

TEST(BlasInPanels, GivesTheProductsOfFloat64InEveryLayout) {
  const auto restore = with_matmul(CpuMatmul::kAuto);
  torch::set_num_threads(1);
  ASSERT_EQ(core::fastest_gemm({129, 45, 3100}, kZen3, 1), Gemm::kBlasInPanels);
  expect_exact_in_every_layout(129, 45, 3100);
}

TEST_F(OnednnMatmul, GivesTheProductsOfFloat64InEveryLayout) {
  const auto restore = with_matmul(CpuMatmul::kOnednn);
  expect_exact_in_every_layout(257, 300, 259);
  const Tensor batch = whole_numbers({5, 200, 130});
  for (const Tensor& right :
       {batch.mT(), batch.mT().contiguous(), batch[0].t().expand({5, -1, -1})}) {
    EXPECT_TRUE(same(batch.bmm(right),
                     batch.to(torch::kDouble).bmm(right.to(torch::kDouble)).to(torch::kFloat)));
  }
}

/// Every form of the operators, for matrices or for batches. Each gives `left @ right`, with
/// `bias` ignored or taken out again.
std::vector<Tensor> products_in_every_form(const Tensor& left, const Tensor& right,
                                           const Tensor& bias) {
  const auto spoilt = [&] { return torch::full_like(bias, NAN); };
  Tensor out = spoilt();
  Tensor biased_out = spoilt();
  if (left.dim() == 2) {
    return {left.mm(right),
            at::mm_out(out, left, right),
            spoilt().addmm(left, right, 0),
            spoilt().addmm_(left, right, 0, 2) / 2,
            bias.clone().addmm_(left, right) - bias,
            (bias.clone().addmm_(left, right, -2, 4) + (2 * bias)) / 4,
            at::addmm_out(biased_out, bias[0], left, right) - bias[0]};
  }
  return {left.bmm(right), at::bmm_out(out, left, right), spoilt().baddbmm(left, right, 0, 0.5) * 2,
          (bias.clone().baddbmm_(left, right, -2, 4) + (2 * bias)) / 4,
          at::baddbmm_out(biased_out, bias[0], left, right) - bias[0]};
}

TEST_F(OnednnMatmul, TakesTheFormsThatAddOrWriteToATensor) {
  torch::manual_seed(0);
  for (const bool is_batch : {false, true}) {
    const auto shaped = [&](const Tensor& batch) { return is_batch ? batch : batch[0]; };
    const Tensor left = shaped(whole_numbers({2, 130, 1030}));
    const Tensor right = shaped(whole_numbers({2, 1030, 131}));
    const Tensor bias = shaped(whole_numbers({2, 130, 131}));
    const Tensor exact = left.to(torch::kDouble).matmul(right.to(torch::kDouble)).to(torch::kFloat);
    const Tensor rough = torch::randn_like(left);
    const Tensor plain = rough.matmul(right);

    const auto restore = with_matmul(CpuMatmul::kOnednn);
    for (const Tensor& product : products_in_every_form(left, right, bias)) {
      EXPECT_TRUE(same(product, exact));
    }
    for (const Tensor& product : products_in_every_form(rough, right, bias * 0)) {
      EXPECT_TRUE(close(product / 256, plain / 256, 1e-5));
      EXPECT_FALSE(same(product, plain));
    }
  }
}

TEST_F(OnednnMatmul, LeavesOddDestinationsAndFactorsToLibtorch) {
  torch::set_num_threads(1);
  const Tensor square = whole_numbers({300, 300});
  const Tensor exact = square.mm(square);
  const auto onto_an_operand = [&] {
    const Tensor both = square.clone();
    return both.addmm_(both, square);
  };
  const Tensor overlapped = onto_an_operand();
  const auto restore = with_matmul(CpuMatmul::kOnednn);
  EXPECT_TRUE(same(onto_an_operand(), overlapped));
  Tensor with_its_bias = square[0].repeat({300, 1});
  at::addmm_out(with_its_bias, with_its_bias[0], square, square);
  EXPECT_TRUE(same(with_its_bias, exact + square[0]));
  Tensor empty = torch::empty({0});
  Tensor by_columns = torch::empty({300, 300}).t();
  Tensor wider = torch::zeros({300, 301});
  EXPECT_TRUE(same(at::mm_out(empty, square, square), exact));
  EXPECT_TRUE(same(at::mm_out(by_columns, square, square), exact));
  EXPECT_TRUE(same(wider.narrow(1, 1, 300).addmm_(square, square), exact));
  EXPECT_EQ(wider.select(1, 0).count_nonzero().item<int>(), 0);
  EXPECT_TRUE(same(square.addmm(square, square, 2, 0), 2 * square));
  EXPECT_THROW(torch::zeros({300}).addmm_(square, square), c10::Error);
  EXPECT_THROW(torch::zeros({300, 300}, torch::kDouble).addmm_(square, square), c10::Error);
}

TEST_F(OnednnMatmul, AddsUpPanelsOfTheInnerDimension) {
  torch::set_num_threads(1);
  const Tensor left = whole_numbers({33, (2 * core::kPanelDepth) + 1});
  const Tensor right = whole_numbers({left.size(1), 47});
  const Tensor exact = left.to(torch::kDouble).mm(right.to(torch::kDouble)).to(torch::kFloat);
  for (const bool adds : {false, true}) {
    const Tensor result = torch::ones_like(exact);
    core::gemm(Gemm::kOnednnInPanels, adds ? left : left.t().contiguous().t(), right, result,
               adds ? 3 : 0, 2);
    EXPECT_TRUE(same(result, (2 * exact) + (adds ? 3 : 0)));
  }
}

TEST_F(OnednnMatmul, ReachesTheLayersOfAModelAndTheirGradients) {
  torch::manual_seed(0);
  torch::nn::Linear layer(1024, 300);
  const Tensor rows = torch::randn({1024, 1024});
  const auto results = [&](CpuMatmul choice) {
    const auto restore = with_matmul(choice);
    const Tensor output = layer(rows);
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
  const Tensor square = torch::ones({300, 300});
  EXPECT_THROW(square.mm(torch::ones({301, 300})), c10::Error);
  EXPECT_THROW(square.mm(square.to(torch::kDouble)), c10::Error);
  EXPECT_THROW(torch::addmm(torch::ones({7}), square, square), c10::Error);
  const Tensor spoilt = square.clone();
  spoilt[0][0] = std::nanf("");
  EXPECT_EQ(spoilt.mm(square).isnan().sum().item<int>(), 300);
}

using Function = std::function<Tensor(const std::vector<Tensor>&)>;

/// The result, and then the gradient of each input, computed in that type.
std::vector<Tensor> with_gradients(const Function& function, std::vector<Tensor> inputs,
                                   at::ScalarType dtype) {
  for (Tensor& input : inputs) input = input.to(dtype).detach().requires_grad_();
  const Tensor result = function(inputs);
  torch::manual_seed(1);
  std::vector<Tensor> all =
      torch::autograd::grad({result}, inputs, {whole_numbers(result.sizes()).to(dtype) / 4});
  all.insert(all.begin(), result.detach());
  return all;
}

/// Against LibTorch's own kernels in float64. `tolerance` is a share of the largest element.
void expect_like_float64(const Function& function, const std::vector<Tensor>& inputs,
                         at::ScalarType dtype, double tolerance) {
  const std::vector<Tensor> exact = with_gradients(function, inputs, torch::kDouble);
  const auto restore = with_matmul(CpuMatmul::kAuto);
  for (const int threads : {1, 2}) {
    torch::set_num_threads(threads);
    const std::vector<Tensor> actual = with_gradients(function, inputs, dtype);
    for (std::size_t i = 0; i < exact.size(); ++i) {
      EXPECT_TRUE(
          close(actual[i], exact[i].to(dtype), tolerance * exact[i].abs().max().item<double>()))
          << "result " << i << " in " << dtype << " on " << threads << " threads";
    }
  }
}

/// Shows that a test has reached a kernel of ours, which rounds otherwise than LibTorch's.
void expect_own_kernels(const Function& function, const std::vector<Tensor>& inputs) {
  torch::set_num_threads(1);
  const std::vector<Tensor> theirs = with_gradients(function, inputs, torch::kFloat);
  const auto restore = with_matmul(CpuMatmul::kAuto);
  const std::vector<Tensor> ours = with_gradients(function, inputs, torch::kFloat);
  const std::vector<Tensor> again = with_gradients(function, inputs, torch::kFloat);
  for (std::size_t i = 0; i < ours.size(); ++i) {
    EXPECT_FALSE(same(ours[i], theirs[i]));
    EXPECT_TRUE(same(ours[i], again[i]));
  }
}

TEST(Gelu, IsThatOfFloat64InEveryLayout) {
  const Function gelu = [](const auto& x) { return torch::gelu(x[0], "tanh"); };
  const Tensor values = torch::linspace(-12, 12, 301L * 203).to(torch::kBFloat16).view({301, 203});
  expect_own_kernels(gelu, {values});
  for (const Tensor& input : {values, values.t(), values.narrow(1, 3, 50), values[150] / 64}) {
    expect_like_float64(gelu, {input}, torch::kFloat, 1e-6);
    expect_like_float64(gelu, {input}, torch::kBFloat16, 0x1p-7);
  }
}

TEST(Gelu, KeepsExtremesAndNonNumbers) {
  const auto restore = with_matmul(CpuMatmul::kAuto);
  const Tensor large = torch::tensor({1e30F, 50.0F, 0.0F, -50.0F, -1e30F});
  EXPECT_TRUE(same(torch::gelu(large, "tanh"), large.relu()));
  EXPECT_TRUE(torch::gelu(torch::full({40}, std::nanf("")), "tanh").isnan().all().item<bool>());
  EXPECT_EQ(torch::gelu(torch::empty({0, 3}), "tanh").numel(), 0);
  EXPECT_THROW(torch::gelu(large, "quick"), c10::Error);
}

Function attention(bool is_causal, std::optional<double> scale = {}, const Tensor& mask = {}) {
  return [=](const auto& x) {
    return torch::scaled_dot_product_attention(
        x[0], x[1], x[2], mask.defined() ? std::optional(mask) : std::nullopt, 0, is_causal, scale,
        /*enable_gqa=*/x[0].size(1) != x[1].size(1));
  };
}

TEST(Attention, IsThatOfFloat64ForAnyLengthsHeadsAndLayout) {
  torch::manual_seed(0);
  // Query heads, key heads, queries, keys and width.
  for (const auto [heads, key_heads, queries, keys, width] : {std::array{2, 2, 64, 64, 64},
                                                              {6, 2, 77, 77, 19},
                                                              {3, 1, 17, 100, 8},
                                                              {2, 2, 100, 33, 80}}) {
    const std::vector inputs = {torch::randn({2, queries, heads, width}).transpose(1, 2),
                                torch::randn({2, key_heads, keys, width}),
                                torch::randn({2, key_heads, keys, width + 5}).narrow(3, 2, width)};
    for (const bool is_causal : {false, true}) {
      SCOPED_TRACE(testing::Message() << queries << " on " << keys << ", causal " << is_causal);
      expect_own_kernels(attention(is_causal), inputs);
      expect_like_float64(attention(is_causal), inputs, torch::kFloat, 5e-6);
      // Scores in the hundreds, whose exponentials overflow unless the largest is taken out.
      expect_like_float64(attention(is_causal, 8), inputs, torch::kFloat, 5e-4);
    }
  }
}

TEST(Attention, LetsNoPositionSeeTheFutureAndKeepsNonNumbers) {
  const auto restore = with_matmul(CpuMatmul::kAuto);
  const Tensor x = torch::randn({2, 2, 50, 16});
  const Tensor keys = x.clone();
  keys.select(2, 40).fill_(std::nanf(""));
  const Tensor spoilt = attention(true)({x, keys, x});
  EXPECT_TRUE(same(spoilt.slice(2, 0, 40), attention(true)({x, x, x}).slice(2, 0, 40)));
  EXPECT_TRUE(spoilt.slice(2, 40).isnan().all().item<bool>());
}

TEST(Widening, RoundsTheExactResultOfEachProductOnce) {
  torch::manual_seed(0);
  const auto w = whole_numbers;
  const std::vector<std::pair<Function, std::vector<Tensor>>> cases = {
      // Each side is longer than a panel in one of these.
      {[](auto x) { return x[0].mm(x[1].t()); }, {w({1030, 40}), w({1100, 40})}},
      {[](auto x) { return torch::addmm(x[0], x[1], x[2], 2, 3); },
       {w({1, 1}).expand({9, 30}), w({9, 2100}), w({2100, 30})}},
      {[](auto x) { return torch::linear(x[0], x[1], x[2]); },
       {w({2, 5, 300}), w({1100, 300}), w({1100})}},
      {[](auto x) { return x[0].clone().addmm_(x[1], x[2]); },
       {w({9, 7}), w({9, 300}), w({300, 7})}},
      {[](auto x) { return x[0].bmm(x[1].mT()); }, {w({3, 9, 300}), w({3, 7, 300})}},
      {[](auto x) { return torch::baddbmm(x[0], x[1], x[2]); },
       {w({3, 9, 7}), w({3, 9, 300}), w({3, 300, 7})}},
      {[](auto x) { return torch::conv2d(x[0], x[1], x[2]); },
       {w({2, 30, 9, 9}), w({8, 30, 3, 3}), w({8})}}};
  for (std::size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(i);
    // The derivative of the second multiplies a rounded product by 3, and rounds again.
    expect_like_float64(cases[i].first, cases[i].second, torch::kBFloat16, i == 1 ? 0x1p-7 : 0);
    expect_like_float64(cases[i].first, cases[i].second, torch::kHalf, 0);
  }
}

TEST(Widening, IsForTheTypesThatTheProcessorCannotMultiply) {
  const auto restore = with_matmul(CpuMatmul::kAuto);
  const auto widens = [](const std::function<Tensor()>& product) {
    static bool has_converted = false;
    has_converted = false;
    // Without NDEBUG, `inputs()` checks a flag that a release build of LibTorch never sets.
    const auto after = [](const at::RecordFunction& call, at::ObserverContext* /*context*/) {
      has_converted |= std::string_view(call.name()) == "aten::_to_copy" &&
                       call.outputs()[0].toTensor().scalar_type() == at::kFloat;
    };
    const at::CallbackHandle handle =
        at::addThreadLocalCallback(at::RecordFunctionCallback(nullptr, after).needsOutputs(true));
    product();
    at::removeCallback(handle);
    return has_converted;
  };
  const Tensor x = torch::ones({4, 4, 4, 4}, torch::kBFloat16);
  const std::vector<std::function<Tensor()>> products = {
      [&] { return x[0][0].mm(x[0][0]); }, [&] { return torch::linear(x, x[0][0], x[0][0][0]); },
      [&] { return x.matmul(x); }, [&] { return torch::conv2d(x, x); },
      [&] { return attention(true)({x, x, x}); }};
  for (const auto& product : products) EXPECT_TRUE(widens(product));
  core::choose_cpu_kernels(CpuMatmul::kAuto, {.has_bf16 = true});
  EXPECT_FALSE(widens(products[0]));
  EXPECT_FALSE(widens(products.back()));
  EXPECT_TRUE(widens([half = x[0][0].to(torch::kHalf)] { return half.mm(half); }));
  core::choose_cpu_kernels(CpuMatmul::kAuto, {.is_amd = true, .has_bf16 = true});
  EXPECT_FALSE(widens(products[0]));
  EXPECT_TRUE(widens(products.back()));
}

TEST(Widening, CoversAttentionAndRecurrentLayers) {
  torch::manual_seed(0);
  const auto heads = [] { return torch::randn({2, 2, 40, 16}).to(torch::kBFloat16); };
  for (const Tensor& mask : {Tensor(), torch::rand({40, 40}).lt(0.7)}) {
    expect_like_float64(attention(false, {}, mask), {heads(), heads(), heads()}, torch::kBFloat16,
                        0x1p-6);
  }
  torch::nn::LSTM lstm(16, 8);
  const Tensor steps = torch::randn({5, 3, 16});
  const auto run = [&] {
    const Tensor output = std::get<0>(lstm(steps)).to(torch::kFloat);
    return std::pair(output, torch::autograd::grad({output.sum()}, lstm->parameters())[0]);
  };
  const auto [exact, exact_gradient] = run();
  const auto restore = with_matmul(CpuMatmul::kAuto);
  const core::AutocastScope autocast(c10::kCPU, torch::kBFloat16);
  const auto [output, gradient] = run();
  EXPECT_TRUE(close(output, exact, 0x1p-6));
  EXPECT_TRUE(close(gradient, exact_gradient, 0x1p-6 * exact_gradient.abs().max().item<double>()));
}

TEST(Widening, OverflowsAsFp16DoesAndLeavesMistakesAsTheyWere) {
  const auto restore = with_matmul(CpuMatmul::kAuto);
  const Tensor half = torch::full({4, 4}, 200, torch::kHalf);
  EXPECT_TRUE(half.mm(half).isinf().all().item<bool>());
  Tensor out = torch::empty({0}, torch::kHalf);
  EXPECT_TRUE(same(torch::mm_out(out, half / 200, half), half * 4));
  EXPECT_THROW(half.mm(half.to(torch::kFloat)), c10::Error);
  EXPECT_THROW(half.mm(half.narrow(0, 0, 3)), c10::Error);
  EXPECT_THROW(half.unsqueeze(0).bmm(half.unsqueeze(0).to(torch::kBFloat16)), c10::Error);
}

}  // namespace
}  // namespace muster::test

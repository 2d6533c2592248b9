#include <muster/muster.h>

#include "core/quant/packing.h"
#include "tests/support/matchers.h"
#include "tests/support/quantizable.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

double relative_error(const torch::Tensor& actual, const torch::Tensor& expected) {
  return ((actual - expected).norm() / expected.norm()).item<double>();
}

class Quantize : public testing::TestWithParam<Quantization> {
 protected:
  static std::shared_ptr<Quantizable> make() {
    torch::manual_seed(0);
    return std::make_shared<Quantizable>();
  }

  /// Weights are uniform, and rounding to n even levels is then off by 1 / n of their size.
  const double rounding = GetParam() == Quantization::kInt8 ? 1.0 / 254 : 1.0 / 15;
  const std::shared_ptr<Quantizable> plain = make();
  const std::shared_ptr<Quantizable> model = make();
  const std::vector<std::string> names =
      quantize(model, {.type = GetParam(), .keep = {"layers.2"}});
  const torch::Tensor x = Quantizable::rows(0);
};

TEST_P(Quantize, RoundsTheLinearLayersButTheHeadAndThoseThatAreKept) {
  EXPECT_THAT(names, testing::ElementsAre("layers.0.weight", "layers.1.weight"));
  const double error = relative_error(model->layer(0).weight.clone(), plain->layer(0).weight);
  EXPECT_GT(error, rounding / 2);
  EXPECT_LT(error, rounding * 1.1);
  EXPECT_TRUE(same(model->layer(2).weight, plain->layer(2).weight));
  EXPECT_TRUE(same(model->lm_head->weight, plain->lm_head->weight));
  EXPECT_LT(compute_module_sizes(model).at("layers.0"),
            compute_module_sizes(plain).at("layers.0") / 3);
}

TEST_P(Quantize, TheKernelsAndAutogradBothComputeWithTheRoundedWeights) {
  for (const auto& [name, values] : state_of(*model)) {
    plain->named_parameters()[name].detach().copy_(values);
  }
  const torch::Tensor input = x.clone().requires_grad_();
  const auto gradient_in = [&](Quantizable& one) {
    return torch::autograd::grad({one.forward(input).square().sum()}, {input}).front();
  };
  EXPECT_TRUE(same(gradient_in(*model), gradient_in(*plain)));

  const torch::NoGradGuard no_grad;
  // They round their input and their result to bfloat16.
  const double error = relative_error(model->layer(0).forward(x), plain->layer(0).forward(x));
  EXPECT_GT(error, 0);
  EXPECT_LT(error, 1.0 / 256);
  // It is square, so only its strides tell that this is another product.
  EXPECT_TRUE(same(x.mm(model->layer(0).weight), x.mm(plain->layer(0).weight)));
}

TEST_P(Quantize, EmptyWeightsAreQuantisedAsTheyLoadWhereverTheyGo) {
  const TempDir folder;
  save_tensors(state_of(*plain), folder / "model.safetensors");
  const torch::NoGradGuard no_grad;
  for (const DeviceMap& map :
       {DeviceMap{{"", "cpu"}}, DeviceMap{{"layers", "disk"}, {"lm_head", "cpu"}}}) {
    const auto empty = init_empty_weights([] { return std::make_shared<Quantizable>(); });
    quantize(empty, {.type = GetParam(), .keep = {"layers.2"}});
    EXPECT_THAT([&] { empty->layer(0).forward(x); }, fails_with("before it had values"));
    load_checkpoint_and_dispatch(empty, map, {.weights = folder.path()},
                                 {.offload_folder = folder / "offload"});
    EXPECT_TRUE(same(empty->forward(x), model->forward(x)));
  }
}

TEST_P(Quantize, WhatWouldBeLostIsRefused) {
  const torch::Tensor& weight = model->layer(0).weight;
  EXPECT_THAT([&] { weight.detach().mul_(2); }, fails_with("'layers.0.weight' is quantised"));
  EXPECT_THAT([&] { model->to(torch::kDouble); }, fails_with("is quantised"));
  EXPECT_THAT([&] { quantize(model); }, fails_with("quantised already"));
  EXPECT_THAT([&] { quantize(plain, {.keep = {"router"}}); }, fails_with("'router'"));
  weight.set_requires_grad(true);
  EXPECT_THAT([&] { model->forward(x); }, fails_with("cannot be trained"));
  plain->layer(0).weight.detach()[3][4] = std::nan("");
  EXPECT_THAT([&] { quantize(plain); }, fails_with("'layers.0.weight'", "not finite"));
}

INSTANTIATE_TEST_SUITE_P(Types, Quantize, testing::Values(Quantization::kInt8, Quantization::kInt4),
                         [](const auto& test) { return test.index == 0 ? "int8" : "int4"; });

TEST(Interleaving, IsValidOnlyAsAnOrderOfAWholeBlock) {
  EXPECT_TRUE(core::Interleaving::of_this_processor().is_valid());
  EXPECT_TRUE((core::Interleaving{{0, 2, 1, 3}}.is_valid()));
  for (const auto& places :
       std::vector<std::vector<std::int64_t>>{{}, {0}, {0, 1, 2}, {0, 0}, {0, 2}, {-1, 0}}) {
    EXPECT_FALSE(core::Interleaving{places}.is_valid());
  }
}

}  // namespace
}  // namespace muster::test

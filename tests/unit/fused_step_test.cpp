#include "runtime/optim/fused_step.h"

#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

namespace optim = torch::optim;

/// Alternates fused steps with LibTorch's own, which works only if they share their state.
template <typename Type, typename Options>
void expect_like_own_step(const Options& options, torch::Dtype dtype, double tolerance) {
  torch::manual_seed(0);
  const torch::Tensor start =
      torch::rand({3, 5, 7, 2}, dtype).contiguous(torch::MemoryFormat::ChannelsLast);
  const torch::Tensor expected = start.clone();
  const torch::Tensor actual = start.clone();
  Type own({expected}, options);
  Type fused({actual}, options);
  for (int step = 0; step < 5; ++step) {
    expected.mutable_grad() = torch::randn_like(start);
    actual.mutable_grad() = expected.grad().clone();
    own.step();
    if (step % 2 == 0 && detail::try_fused_step(fused)) continue;
    // Old versions of LibTorch have no usable kernel for that one case.
    ASSERT_TRUE(step % 2 != 0 || (std::is_same_v<Type, optim::SGD> && dtype == torch::kBFloat16));
    fused.step();
  }
  EXPECT_TRUE(close(actual, expected, tolerance));
  EXPECT_FALSE(close(actual, start, 0.2));
}

TEST(FusedStep, EqualsLibTorchsOwn) {
  for (const auto& [dtype, tolerance] :
       {std::pair(torch::kFloat, 1e-6), std::pair(torch::kDouble, 1e-12),
        std::pair(torch::kBFloat16, 0.04)}) {
    SCOPED_TRACE(c10::toString(dtype));
    expect_like_own_step<optim::AdamW>(optim::AdamWOptions(0.1).weight_decay(0.3).betas({0.8, 0.9}),
                                       dtype, tolerance);
    expect_like_own_step<optim::Adam>(optim::AdamOptions(0.1).weight_decay(0.3).amsgrad(true),
                                      dtype, tolerance);
    expect_like_own_step<optim::SGD>(
        optim::SGDOptions(0.1).momentum(0.9).dampening(0.2).weight_decay(0.1), dtype, tolerance);
    expect_like_own_step<optim::SGD>(optim::SGDOptions(0.1), dtype, tolerance);
  }
}

TEST(FusedStep, RefusesStateOfAnotherShape) {
  const torch::Tensor weight = torch::ones({900});
  weight.mutable_grad() = torch::ones({900});
  optim::AdamW adamw({weight}, 0.1);
  adamw.step();
  static_cast<optim::AdamWParamState&>(*adamw.state().begin()->second).exp_avg(torch::ones({2}));
  EXPECT_THAT([&] { detail::try_fused_step(adamw); }, fails_with("[2]", "[900]"));
}

TEST(FusedStep, LeavesSubclassesAndMismatchedLayoutsToTheirOwnStep) {
  struct Custom : optim::SGD {
    using SGD::SGD;
  };
  const torch::Tensor weight = torch::ones({2, 3});
  weight.mutable_grad() = torch::ones({2, 3});
  Custom custom({weight}, 0.1);
  EXPECT_FALSE(detail::try_fused_step(custom));
  weight.mutable_grad() = torch::ones({3, 2}).t();
  optim::SGD sgd({weight}, 0.1);
  EXPECT_FALSE(detail::try_fused_step(sgd));
  EXPECT_TRUE(same(weight, torch::ones({2, 3})));
}

}  // namespace
}  // namespace muster::test

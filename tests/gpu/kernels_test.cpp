// Muster's CUDA kernels, against LibTorch's for the CPU in float64.

#include "core/kernels/gpu/kernels.h"

#include "tests/gpu/on_gpu.h"

namespace muster::test {
namespace {

using torch::Tensor;
using Shape = std::vector<std::int64_t>;

constexpr std::array kHalfTypes = {torch::kBFloat16, torch::kHalf};

TEST_F(OnGpu, WideningAndAddingAreExact) {
  for (const at::ScalarType dtype : kHalfTypes) {
    const Tensor wide = random({513, 520});
    const Tensor half = random({513, 520}, dtype);
    half[0].slice(0, 0, 2).copy_(torch::tensor({INFINITY, 1e-7F}));
    const Tensor sum = (exact(wide) + exact(half)).to(torch::kFloat);
    EXPECT_TRUE(core::gpu::try_add(wide, half, 1).cpu().equal(sum));
    EXPECT_TRUE(core::gpu::try_add(half, wide, 1).cpu().equal(sum));

    const Tensor room = random({514, 520});
    const Tensor behind = room[-1].clone();
    EXPECT_TRUE(
        exact(core::gpu::try_copy(room.slice(0, 0, -1).t(), half.t())).equal(exact(half.t())));
    EXPECT_TRUE(room[-1].equal(behind));
  }
}

TEST_F(OnGpu, OtherLayoutsAreLeftToLibTorch) {
  const Tensor wide = random({1024, 1024});
  const Tensor half = random({1024, 1024}, torch::kBFloat16);
  const std::vector<std::function<Tensor(const Tensor&)>> views = {
      [](const Tensor& all) { return all.slice(1, 8); },
      [](const Tensor& all) { return all.flatten().slice(0, 1, -1023).view({-1, 1024}); },
      [](const Tensor& all) { return all.flatten().slice(0, 0, 1023 * 1023).view({1023, 1023}); },
      [](const Tensor& all) { return all[0].expand_as(all); },
      [](const Tensor& all) { return at::_neg_view(all); }};
  for (const auto& view : views) {
    EXPECT_FALSE(core::gpu::try_add(view(wide), view(half), 1).defined());
    EXPECT_FALSE(core::gpu::try_copy(view(wide), view(half)).defined());
    EXPECT_FALSE(core::gpu::try_sum(view(half), {0}, false).defined());
    const Tensor each = random({view(wide).size(0)});
    EXPECT_FALSE(core::gpu::try_layer_norm_backward(view(wide), view(wide), each, each,
                                                    random({view(wide).size(1)}))[0]
                     .defined());
  }
  EXPECT_FALSE(core::gpu::try_add(wide, half, 2).defined());
  EXPECT_FALSE(core::gpu::try_add(wide, half[0], 1).defined());
  EXPECT_FALSE(core::gpu::try_copy(wide, half.t()).defined());
  EXPECT_FALSE(core::gpu::try_sum(half.t(), {0}, false).defined());
  for (const Shape& dims : {Shape{1}, Shape{0, 1}, Shape{}}) {
    EXPECT_FALSE(core::gpu::try_sum(half, dims, false).defined());
  }
}

TEST_F(OnGpu, SumsOverRowsAreRoundedOnce) {
  for (const at::ScalarType dtype : kHalfTypes) {
    for (const Shape& shape : {Shape{2049, 136}, Shape{3, 101, 1032}}) {
      const Tensor values = random(shape, dtype);
      const bool keepdim = dtype == torch::kHalf;
      const Shape dims = shape.size() == 2 ? Shape{0} : Shape{0, 1};
      const Tensor sums = core::gpu::try_sum(values, dims, keepdim);
      EXPECT_EQ(sums.scalar_type(), dtype);
      EXPECT_TRUE(is_near(sums, exact(values).sum(dims, keepdim), rounding_of(dtype)))
          << values.sizes();
    }
  }
}

TEST_F(OnGpu, LayerNormHasTheGradientsOfFloat64) {
  for (const Shape& shape : {Shape{343, 768}, Shape{2, 1001, 132}, Shape{65, 4096}}) {
    const Shape width = {shape.back()};
    const Tensor input = random(shape) + 3;
    const Tensor weight = random(width);
    const Tensor slope = random(shape);
    const auto [output, means, rstds] = torch::native_layer_norm(input, width, weight, {}, 1e-5);
    const auto actual = core::gpu::try_layer_norm_backward(slope, input, means, rstds, weight);

    const std::vector leaves = {exact(input), exact(weight), exact(weight)};
    for (const Tensor& leaf : leaves) leaf.set_requires_grad(true);
    const std::vector<Tensor> expected = torch::autograd::grad(
        {torch::layer_norm(leaves[0], width, leaves[1], leaves[2])}, leaves, {exact(slope)});
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(is_near(actual.at(i), expected[i], rounding_of(torch::kFloat)))
          << slope.sizes() << ", gradient " << i;
    }
  }
}

TEST_F(OnGpu, RowsAreScoredAsInFloat64) {
  for (const at::ScalarType dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf}) {
    for (const auto& [classes, stride] : std::vector<std::array<std::int64_t, 2>>{
             {50'257, 50'304}, {50'257, 50'257}, {256, 256}, {5, 8}}) {
      for (const float smoothing : {0.0F, 0.1F}) {
        SCOPED_TRACE(testing::Message() << dtype << ", " << classes << ", " << smoothing);
        const Tensor padded = 4 * random({3, stride}, dtype);
        const Tensor padding = padded.slice(1, classes).clone();
        const Tensor logits = padded.slice(1, 0, classes);
        const Tensor labels = torch::randint(2, classes, {3}, torch::kLong);
        labels[0] = classes - 1;
        if (smoothing == 0) logits.slice(1, 0, 2).fill_(-INFINITY);
        const Tensor factors = random({3});
        const Tensor leaf = exact(logits).requires_grad_();
        const Tensor losses =
            torch::cross_entropy_loss(leaf, labels, {}, at::Reduction::None, -100, smoothing);
        losses.backward(exact(factors));

        const double rounding = rounding_of(torch::kFloat);
        EXPECT_TRUE(
            is_near(core::gpu::score_rows(logits, labels.to(logits.device()), {}, smoothing),
                    losses.detach(), rounding));
        EXPECT_TRUE(exact(logits).equal(leaf));
        EXPECT_TRUE(
            is_near(core::gpu::score_rows(logits, labels.to(logits.device()), factors, smoothing),
                    losses.detach(), rounding));
        EXPECT_TRUE(is_near(logits, leaf.grad(), rounding_of(dtype)));
        EXPECT_TRUE(padded.slice(1, classes).equal(padding));
      }
    }
  }
}

}  // namespace
}  // namespace muster::test

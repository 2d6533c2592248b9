#pragma once

// The data and the model of the tutorial, which are the same with Muster and without.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/torch.h>

/// Stands in for `torch::data::datasets::MNIST`, and needs no download: the digits of a
/// seven-segment display, shifted and noisy, in images of 28 by 28.
class Digits : public torch::data::Dataset<Digits> {
 public:
  Digits(std::int64_t count, std::uint64_t seed) {
    const at::Generator random = at::detail::createCPUGenerator(seed);
    labels_ = torch::randint(10, {count}, random, torch::kLong);
    images_ = 0.4 * torch::randn({count, 1, 28, 28}, random);
    const torch::Tensor corners = torch::randint(2, 9, {count, 2}, random, torch::kLong);
    const torch::Tensor glyphs = draw_glyphs();
    for (std::int64_t i = 0; i < count; ++i) {
      images_[i][0]
          .narrow(0, corners[i][0].item<int>(), 18)
          .narrow(1, corners[i][1].item<int>(), 10)
          .add_(glyphs[labels_[i].item<int>()]);
    }
  }

  torch::data::Example<> get(std::size_t index) override {
    const auto i = static_cast<std::int64_t>(index);
    return {images_[i], labels_[i]};
  }
  std::optional<std::size_t> size() const override { return labels_.numel(); }

 private:
  static torch::Tensor draw_glyphs() {
    // Top, left, height and width of the segments a to g.
    const std::vector<std::array<int, 4>> segments = {{0, 0, 2, 10},  {0, 8, 9, 2}, {9, 8, 9, 2},
                                                      {16, 0, 2, 10}, {9, 0, 9, 2}, {0, 0, 9, 2},
                                                      {8, 0, 2, 10}};
    const std::vector<std::string> lit = {"abcdef", "bc",     "abdeg", "abcdg",   "bcfg",
                                          "acdfg",  "acdefg", "abc",   "abcdefg", "abcdfg"};
    torch::Tensor glyphs = torch::zeros({10, 18, 10});
    for (int digit = 0; digit < 10; ++digit) {
      for (const char letter : lit[digit]) {
        const auto [top, left, height, width] = segments[letter - 'a'];
        glyphs[digit].narrow(0, top, height).narrow(1, left, width).fill_(1);
      }
    }
    return glyphs;
  }

  torch::Tensor images_;
  torch::Tensor labels_;
};

inline torch::nn::Sequential make_net() {
  using namespace torch::nn;
  // NOLINTNEXTLINE(modernize-return-braced-init-list): the constructor is explicit.
  return Sequential(Conv2d(1, 10, 5), MaxPool2d(2), ReLU(), Conv2d(10, 20, 5), MaxPool2d(2), ReLU(),
                    Flatten(), Linear(320, 50), ReLU(), Linear(50, 10));
}

#pragma once

#include "tests/support/tensors.h"

namespace muster::test {

/// Where the CUDA kernels run: on a GPU, or in the emulator on the CPU. Empty: there is no GPU.
std::optional<c10::Device> kernel_device();

class OnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!kernel_device()) GTEST_SKIP() << "there is no GPU";
    torch::manual_seed(0);
  }

  static torch::Tensor random(at::IntArrayRef shape, at::ScalarType dtype = torch::kFloat) {
    return torch::randn(shape).to(kernel_device().value(), dtype);
  }
  static torch::Tensor exact(const torch::Tensor& tensor) {
    return tensor.cpu().to(torch::kDouble);
  }

  /// `tolerance` is a share of the largest element.
  static testing::AssertionResult is_near(const torch::Tensor& actual,
                                          const torch::Tensor& expected, double tolerance) {
    return close(exact(actual), expected, tolerance * expected.abs().max().item<double>());
  }

  static double rounding_of(at::ScalarType dtype) {
    if (dtype == torch::kFloat) return 2e-6;
    return dtype == torch::kHalf ? 0x1p-10 : 0x1p-7;
  }
};

}  // namespace muster::test

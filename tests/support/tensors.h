#pragma once

#include <gtest/gtest.h>
#include <muster/tensor_file.h>
#include <torch/torch.h>

namespace muster::test {

/// Same shape, same type, and no element further apart than `tolerance`. A NaN is never close.
inline testing::AssertionResult close(const torch::Tensor& actual, const torch::Tensor& expected,
                                      double tolerance) {
  if (!actual.defined()) return testing::AssertionFailure() << "the tensor is undefined";
  if (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype()) {
    return testing::AssertionFailure()
           << actual.toString() << c10::str(actual.sizes()) << " is not " << expected.toString()
           << c10::str(expected.sizes());
  }
  if (actual.numel() == 0) return testing::AssertionSuccess();
  const auto wide = actual.is_complex() ? torch::kComplexDouble : torch::kDouble;
  const auto distance = (actual.detach().cpu().to(wide) - expected.detach().cpu().to(wide))
                            .abs()
                            .max()
                            .item<double>();
  if (distance <= tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "they differ by " << distance;
}

inline testing::AssertionResult same(const torch::Tensor& actual, const torch::Tensor& expected) {
  return close(actual, expected, 0);
}

/// Copies of a model's parameters and buffers, under all of their names.
inline TensorMap state_of(const torch::nn::Module& model) {
  TensorMap state;
  for (const auto& item : model.named_parameters()) {
    state[item.key()] = item.value().detach().clone();
  }
  for (const auto& item : model.named_buffers()) state[item.key()] = item.value().detach().clone();
  return state;
}

inline void expect_close(const TensorMap& actual, const TensorMap& expected, double tolerance) {
  EXPECT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    EXPECT_TRUE(close(actual.contains(name) ? actual.at(name) : torch::Tensor(), tensor, tolerance))
        << name;
  }
}

}  // namespace muster::test

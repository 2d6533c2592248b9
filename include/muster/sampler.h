#pragma once

#include <torch/data/samplers/base.h>
#include <torch/types.h>

#include <optional>
#include <vector>

namespace muster {

/// What `prepare` takes as a sampler: LibTorch's own, or a class with their `reset` and `next`.
template <typename T>
concept IndexSampler = requires(T& sampler) {
  sampler.reset(std::optional<std::size_t>());
  { sampler.next(std::size_t{}) } -> std::convertible_to<std::optional<std::vector<std::size_t>>>;
};

/// PyTorch's sampler of that name, which LibTorch lacks. It works in a stock loader too.
class WeightedRandomSampler : public torch::data::samplers::Sampler<> {
 public:
  /// Each epoch draws `samples` examples, with chances in proportion to their `weights`.
  WeightedRandomSampler(const at::Tensor& weights, std::size_t samples, bool replacement = true);

  /// Draws a new epoch. It ignores the dataset's size, which is that of the weights.
  void reset(std::optional<std::size_t> size = std::nullopt) override;
  /// The next indices, or nothing at the epoch's end.
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;
  /// Its epoch, and the place in it.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// The reverse.
  void load(torch::serialize::InputArchive& archive) override;

 private:
  at::Tensor weights_;
  std::int64_t samples_;
  bool replacement_;
  /// Those of the epoch that are left. Undefined before the first.
  at::Tensor indices_;
};

}  // namespace muster

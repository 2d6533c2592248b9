#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

namespace muster::core {

/// Multiplies each new gradient of some parameters by one number, before it is added to theirs. So
/// the gradients that anybody sees never carry the scale of a loss.
class GradientFactor {
 public:
  GradientFactor() = default;
  GradientFactor(const GradientFactor&) = delete;
  GradientFactor& operator=(const GradientFactor&) = delete;
  ~GradientFactor() { clear(); }

  /// It may be frozen at present.
  void add(const at::Tensor& parameter);
  void clear();

  double get() const { return state_->factor; }
  /// 0 gives zeros, even for a gradient that is not finite.
  void set(double factor) { state_->factor = factor; }
  /// How many gradients have come by.
  std::uint64_t seen() const { return state_->seen; }

 private:
  struct State {
    std::atomic<double> factor = 1;
    std::atomic<std::uint64_t> seen = 0;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
  std::vector<std::pair<at::Tensor, unsigned>> hooks_;
};

}  // namespace muster::core

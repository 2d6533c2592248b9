#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <unordered_map>

namespace muster::core {

/// Multiplies each new gradient of some parameters by one number, before their other hooks see it
/// and before it is added to theirs. So neither ever carries the scale of a loss.
class GradientFactor {
 public:
  GradientFactor() = default;
  GradientFactor(const GradientFactor&) = delete;
  GradientFactor& operator=(const GradientFactor&) = delete;
  ~GradientFactor() { clear(); }

  /// It may be frozen at present.
  void add(const at::Tensor& parameter);
  void remove(const at::Tensor& parameter);
  void clear();

  double get() const { return state_->factor; }
  /// 0 drops the gradients, as if the parameters had not been used.
  void set(double factor) { state_->factor = factor; }
  /// How many gradients have come by.
  std::uint64_t seen() const { return state_->seen; }
  std::uint64_t seen(const at::Tensor& parameter) const;

 private:
  struct State {
    std::atomic<double> factor = 1;
    std::atomic<std::uint64_t> seen = 0;
  };
  class Multiply;
  class Drop;
  struct Hooked {
    at::Tensor parameter;
    std::shared_ptr<std::atomic<std::uint64_t>> seen;
    /// Only to be compared: the parameter owns them.
    const Multiply* first;
    const Drop* last;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
  std::unordered_map<const void*, Hooked> hooked_;
};

/// While the result lives, new gradients of these leaves are multiplied by `factor`, before their
/// other hooks see them.
std::shared_ptr<void> multiply_gradients_of(const std::vector<at::Tensor>& leaves, double factor);

}  // namespace muster::core

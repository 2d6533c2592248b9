#include "core/autograd/gradient_factor.h"

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <utility>

#include "core/autograd/backward_hooks.h"

namespace muster::core {

class GradientFactor::Multiply final : public torch::autograd::FunctionPreHook {
 public:
  Multiply(at::Tensor parameter, std::shared_ptr<State> state,
           std::shared_ptr<std::atomic<std::uint64_t>> seen)
      : parameter_(std::move(parameter)), state_(std::move(state)), seen_(std::move(seen)) {}

  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
    const at::Tensor& gradient = gradients.front();
    if (!gradient.defined() || !pass_accumulates()) return gradients;
    ++*seen_;
    ++state_->seen;
    const double factor = state_->factor;
    if (factor == 1) return gradients;
    if (factor == 0) return {at::zeros_like(gradient)};
    if (is_unwatched() && leave_factor_to_listener(parameter_, factor)) return gradients;
    return {gradient.mul(factor)};
  }

 private:
  /// Whether the program has no hook on the parameter.
  bool is_unwatched() const {
    // This one, `Drop`, and the one that calls those of `register_hook`.
    constexpr std::size_t kOwnHooks = 3;
    const auto& registered = torch::autograd::impl::get_autograd_meta(parameter_)->cpp_hooks_list_;
    return pass_is_unlimited() && torch::autograd::impl::hooks(parameter_).size() == kOwnHooks &&
           registered &&
           std::ranges::none_of(*registered, [](const auto& hook) { return hook != nullptr; });
  }

  /// It owns this hook, until `GradientFactor::clear` ends the cycle.
  at::Tensor parameter_;
  std::shared_ptr<State> state_;
  std::shared_ptr<std::atomic<std::uint64_t>> seen_;
};

/// It comes after the user's hooks, which expect a tensor.
class GradientFactor::Drop final : public torch::autograd::FunctionPreHook {
 public:
  explicit Drop(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
    return state_->factor == 0 && pass_accumulates() ? std::vector<at::Tensor>(1) : gradients;
  }

 private:
  std::shared_ptr<State> state_;
};

void GradientFactor::add(const at::Tensor& parameter) {
  if (!can_train(parameter) || hooked_.contains(parameter.unsafeGetTensorImpl())) return;
  const bool was_trainable = parameter.requires_grad();
  parameter.set_requires_grad(true);
  // A tensor's first `register_hook` throws away all its other hooks, so that must not come later.
  parameter.remove_hook(parameter.register_hook([](const at::Tensor& /*gradient*/) {}));
  parameter.set_requires_grad(was_trainable);

  const auto seen = std::make_shared<std::atomic<std::uint64_t>>(0);
  auto first = std::make_unique<Multiply>(parameter, state_, seen);
  auto last = std::make_unique<Drop>(state_);
  hooked_.emplace(parameter.unsafeGetTensorImpl(),
                  Hooked{parameter, seen, first.get(), last.get()});
  auto& hooks = torch::autograd::impl::hooks(parameter);
  hooks.insert(hooks.begin(), std::move(first));
  hooks.push_back(std::move(last));
}

std::uint64_t GradientFactor::seen(const at::Tensor& parameter) const {
  const auto found = hooked_.find(parameter.unsafeGetTensorImpl());
  return found == hooked_.end() ? 0 : found->second.seen->load();
}

void GradientFactor::remove(const at::Tensor& parameter) {
  const auto entry = hooked_.extract(parameter.unsafeGetTensorImpl());
  if (entry.empty()) return;
  const Hooked& hooked = entry.mapped();
  std::erase_if(torch::autograd::impl::hooks(hooked.parameter), [&](const auto& hook) {
    return hook.get() == hooked.first || hook.get() == hooked.last;
  });
}

void GradientFactor::clear() {
  while (!hooked_.empty()) remove(hooked_.begin()->second.parameter);
}

std::shared_ptr<void> multiply_gradients_of(const std::vector<at::Tensor>& leaves, double factor) {
  struct Hook final : torch::autograd::FunctionPreHook {
    explicit Hook(double given) : by(given) {}
    std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
      const at::Tensor& gradient = gradients.front();
      if (!gradient.defined() || !pass_accumulates()) return gradients;
      return {by == 0 ? at::zeros_like(gradient) : gradient.mul(by)};
    }
    double by;
  };
  if (factor == 1) return nullptr;
  for (const at::Tensor& leaf : leaves) {
    auto& hooks = torch::autograd::impl::hooks(leaf);
    hooks.insert(hooks.begin(), std::make_unique<Hook>(factor));
  }
  return {nullptr, [leaves](void* /*unused*/) {
            for (const at::Tensor& leaf : leaves) {
              std::erase_if(torch::autograd::impl::hooks(leaf), [](const auto& hook) {
                return dynamic_cast<const Hook*>(hook.get()) != nullptr;
              });
            }
          }};
}

}  // namespace muster::core

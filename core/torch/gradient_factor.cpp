#include "core/torch/gradient_factor.h"

#include <ATen/ops/zeros_like.h>

#include "core/torch/backward_hooks.h"

namespace muster::core {

void GradientFactor::add(const at::Tensor& parameter) {
  if (!can_train(parameter)) return;
  const auto multiply = [state = state_](const at::Tensor& gradient) -> at::Tensor {
    if (!gradient.defined() || !pass_accumulates()) return gradient;
    ++state->seen;
    const double factor = state->factor;
    if (factor == 1) return gradient;
    return factor == 0 ? at::zeros_like(gradient) : gradient.mul(factor);
  };
  const bool was_trainable = parameter.requires_grad();
  parameter.set_requires_grad(true);
  hooks_.emplace_back(parameter, parameter.register_hook(multiply));
  parameter.set_requires_grad(was_trainable);
}

void GradientFactor::clear() {
  for (const auto& [parameter, hook] : std::exchange(hooks_, {})) parameter.remove_hook(hook);
}

}  // namespace muster::core

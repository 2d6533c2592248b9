#include "runtime/optim/fused_step.h"

#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>
#include <torch/version.h>

#include <algorithm>
#include <array>
#include <map>
#include <typeinfo>

#include "base/fail.h"
#include "core/half_types.h"
#include "core/text.h"

namespace muster::detail {
namespace {

namespace optim = torch::optim;

/// On the CPU, that of LibTorch 2.11 computes wrong values for the half types.
constexpr bool kFusedSgdHandlesHalves = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14;

/// The kernels walk through memory, so all of a parameter's tensors must be laid out alike.
bool same_layout(const at::Tensor& parameter, const at::Tensor& other) {
  return other.layout() == at::kStrided && other.device() == parameter.device() &&
         other.scalar_type() == parameter.scalar_type() && other.sizes() == parameter.sizes() &&
         (other.strides() == parameter.strides() ||
          (other.is_contiguous() && parameter.is_contiguous()));
}

/// `state`, or zeros if there is none yet. State that was loaded may have another layout.
at::Tensor state_like(const at::Tensor& parameter, const at::Tensor& state) {
  if (!state.defined()) return at::zeros_like(parameter);
  if (state.sizes() != parameter.sizes()) {
    fail(
        "the optimizer has state of shape {} for a tensor of shape {}. Load the state that was "
        "saved for this model; under FSDP, each rank has its own",
        core::shape_text(state.sizes()), core::shape_text(parameter.sizes()));
  }
  return same_layout(parameter, state) ? state : at::empty_like(parameter).copy_(state);
}

template <typename State>
State& state_of(optim::Optimizer& optimizer, const at::Tensor& parameter) {
  auto& state = optimizer.state()[parameter.unsafeGetTensorImpl()];
  if (!state) state = std::make_unique<State>();
  return static_cast<State&>(*state);
}

/// The tensors of one call of a kernel. On a GPU, a call for each parameter would take longer than
/// the work itself.
struct Batch {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  std::array<std::vector<at::Tensor>, 3> states;

  void add(const at::Tensor& parameter, const std::vector<at::Tensor>& its_states) {
    parameters.push_back(parameter);
    gradients.push_back(parameter.grad());
    for (std::size_t i = 0; i < its_states.size(); ++i) states.at(i).push_back(its_states[i]);
  }
};

/// What the parameters of one call must share.
struct BatchKind {
  BatchKind(const at::Tensor& parameter, std::int64_t count)
      : device(parameter.device().type()), dtype(parameter.scalar_type()), step(count) {}
  auto operator<=>(const BatchKind&) const = default;

  c10::DeviceType device;
  at::ScalarType dtype;
  std::int64_t step;
};
using Batches = std::map<BatchKind, Batch>;

template <typename Options, typename State>
void adam_step(optim::Optimizer& optimizer, const optim::OptimizerOptions& group,
               const std::vector<at::Tensor>& parameters,
               const std::optional<at::Tensor>& grad_scale) {
  const auto& options = static_cast<const Options&>(group);
  Batches batches;
  for (const at::Tensor& parameter : parameters) {
    auto& state = state_of<State>(optimizer, parameter);
    state.exp_avg(state_like(parameter, state.exp_avg()));
    state.exp_avg_sq(state_like(parameter, state.exp_avg_sq()));
    std::vector<at::Tensor> states = {state.exp_avg(), state.exp_avg_sq()};
    if (options.amsgrad()) {
      state.max_exp_avg_sq(state_like(parameter, state.max_exp_avg_sq()));
      states.push_back(state.max_exp_avg_sq());
    }
    state.step(state.step() + 1);
    if (parameter.numel() > 0) {
      batches[{parameter, state.step()}].add(parameter, states);
    }
  }
  for (const auto& [kind, batch] : batches) {
    const std::vector steps(
        batch.parameters.size(),
        at::scalar_tensor(kind.step, batch.parameters.front().options().dtype(at::kFloat)));
    constexpr auto kKernel = std::is_same_v<Options, optim::AdamWOptions>
                                 ? &at::_ops::_fused_adamw_::call
                                 : &at::_ops::_fused_adam_::call;
    kKernel(batch.parameters, batch.gradients, batch.states[0], batch.states[1], batch.states[2],
            steps, options.lr(), std::get<0>(options.betas()), std::get<1>(options.betas()),
            options.weight_decay(), options.eps(), options.amsgrad(),
            /*maximize=*/false, grad_scale, /*found_inf=*/{});
  }
}

void sgd_step(optim::Optimizer& optimizer, const optim::OptimizerOptions& group,
              const std::vector<at::Tensor>& parameters,
              const std::optional<at::Tensor>& grad_scale) {
  const auto& options = static_cast<const optim::SGDOptions&>(group);
  Batches batches;
  for (const at::Tensor& parameter : parameters) {
    std::vector<at::Tensor> states;
    std::int64_t step = 0;
    if (options.momentum() != 0) {
      auto& state = state_of<optim::SGDParamState>(optimizer, parameter);
      step = state.momentum_buffer().defined() ? 2 : 1;  // Only the first is different.
      state.momentum_buffer(state_like(parameter, state.momentum_buffer()));
      states.push_back(state.momentum_buffer());
    }
    if (parameter.numel() > 0) batches[{parameter, step}].add(parameter, states);
  }
  for (const auto& [kind, batch] : batches) {
    at::_fused_sgd_(batch.parameters, batch.gradients, batch.states[0], options.weight_decay(),
                    options.momentum(), options.lr(), options.dampening(), options.nesterov(),
                    /*maximize=*/false, /*is_first_step=*/kind.step == 1, grad_scale);
  }
}

}  // namespace

bool try_fused_step(optim::Optimizer& optimizer, const std::optional<at::Tensor>& grad_scale) {
  // The exact type: a subclass has a step of its own.
  const std::type_info& type = typeid(optimizer);
  auto* step = type == typeid(optim::SGD) ? &sgd_step : nullptr;
  if (type == typeid(optim::AdamW)) step = &adam_step<optim::AdamWOptions, optim::AdamWParamState>;
  if (type == typeid(optim::Adam)) step = &adam_step<optim::AdamOptions, optim::AdamParamState>;
  if (step == nullptr) return false;

  const auto fits_kernel = [&](const at::Tensor& parameter) {
    if (!parameter.grad().defined()) return true;
    const at::ScalarType dtype = parameter.scalar_type();
    const bool is_supported =
        dtype == at::kFloat || dtype == at::kDouble ||
        (core::is_half_type(dtype) && (kFusedSgdHandlesHalves || type != typeid(optim::SGD)));
    return is_supported && parameter.is_non_overlapping_and_dense() &&
           same_layout(parameter, parameter.grad());
  };
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    if (!std::ranges::all_of(group.params(), fits_kernel)) return false;
  }

  const c10::NoGradGuard no_grad;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    std::vector<at::Tensor> parameters = group.params();
    std::erase_if(parameters,
                  [](const at::Tensor& parameter) { return !parameter.grad().defined(); });
    step(optimizer, group.options(), parameters, grad_scale);
  }
  return true;
}

}  // namespace muster::detail

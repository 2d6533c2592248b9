#include "runtime/optimizer_state.h"

#include <torch/optim.h>

namespace muster::detail {
namespace {

namespace optim = torch::optim;

std::optional<std::vector<at::Tensor>> tensors_of(const optim::OptimizerParamState& state) {
  if (const auto* adamw = dynamic_cast<const optim::AdamWParamState*>(&state)) {
    return {{adamw->exp_avg(), adamw->exp_avg_sq(), adamw->max_exp_avg_sq()}};
  }
  if (const auto* adam = dynamic_cast<const optim::AdamParamState*>(&state)) {
    return {{adam->exp_avg(), adam->exp_avg_sq(), adam->max_exp_avg_sq()}};
  }
  if (const auto* rms = dynamic_cast<const optim::RMSpropParamState*>(&state)) {
    return {{rms->square_avg(), rms->momentum_buffer(), rms->grad_avg()}};
  }
  if (const auto* sgd = dynamic_cast<const optim::SGDParamState*>(&state)) {
    return std::vector{sgd->momentum_buffer()};
  }
  if (const auto* adagrad = dynamic_cast<const optim::AdagradParamState*>(&state)) {
    return std::vector{adagrad->sum()};
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::size_t> state_bytes(const optim::Optimizer& optimizer) {
  std::size_t bytes = 0;
  for (const auto& [parameter, state] : optimizer.state()) {
    const auto tensors = tensors_of(*state);
    if (!tensors) return std::nullopt;
    for (const at::Tensor& tensor : *tensors) {
      if (tensor.defined() && !tensor.is_sparse()) bytes += tensor.nbytes();
    }
  }
  return bytes;
}

}  // namespace muster::detail

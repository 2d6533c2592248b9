#include "runtime/optimizer_fields.h"

namespace muster::detail {
namespace {

namespace optim = torch::optim;

template <typename State>
StateFields adam_fields(State& state) {
  return {&state.step(),
          {{"exp_avg", &state.exp_avg()},
           {"exp_avg_sq", &state.exp_avg_sq()},
           {"max_exp_avg_sq", &state.max_exp_avg_sq()}}};
}

}  // namespace

std::optional<StateFields> fields_of(optim::OptimizerParamState& state) {
  if (auto* adamw = exactly<optim::AdamWParamState>(state)) return adam_fields(*adamw);
  if (auto* adam = exactly<optim::AdamParamState>(state)) return adam_fields(*adam);
  if (auto* sgd = exactly<optim::SGDParamState>(state)) {
    return StateFields{.tensors = {{"momentum_buffer", &sgd->momentum_buffer()}}};
  }
  if (auto* rms = exactly<optim::RMSpropParamState>(state)) {
    return StateFields{&rms->step(),
                       {{"square_avg", &rms->square_avg()},
                        {"momentum_buffer", &rms->momentum_buffer()},
                        {"grad_avg", &rms->grad_avg()}}};
  }
  if (auto* adagrad = exactly<optim::AdagradParamState>(state)) {
    return StateFields{&adagrad->step(), {{"sum", &adagrad->sum()}}};
  }
  return std::nullopt;
}

std::unique_ptr<optim::OptimizerParamState> make_state(std::string_view optimizer) {
  if (optimizer == "AdamW") return std::make_unique<optim::AdamWParamState>();
  if (optimizer == "Adam") return std::make_unique<optim::AdamParamState>();
  if (optimizer == "SGD") return std::make_unique<optim::SGDParamState>();
  if (optimizer == "RMSprop") return std::make_unique<optim::RMSpropParamState>();
  return std::make_unique<optim::AdagradParamState>();
}

}  // namespace muster::detail

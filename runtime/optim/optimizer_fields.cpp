#include "runtime/optim/optimizer_fields.h"

#include <array>
#include <bit>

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

/// The function that a virtual call runs. In the Itanium ABI, a pointer to a virtual member starts
/// with its offset in the table, plus 1 on some processors.
template <typename Member>
const void* overrider_of(const optim::Optimizer& optimizer, Member member) {
  const std::size_t slot = std::bit_cast<std::array<std::size_t, 2>>(member)[0] / sizeof(void*);
  return (*reinterpret_cast<const void* const* const*>(&optimizer))[slot];
}

/// Each adds nothing to its base.
template <typename Base, typename Options>
struct Heir : Base {
  Heir() : Base(std::vector<at::Tensor>(), Options(1)) {}
};
struct BareHeir : optim::Optimizer {
  BareHeir() : optim::Optimizer(std::vector<optim::OptimizerParamGroup>(), nullptr) {}
  at::Tensor step(LossClosure /*closure*/) override { return {}; }
};

}  // namespace

bool has_own_serialization(const optim::Optimizer& optimizer) {
  const auto differs_from = [&](const optim::Optimizer& heir) {
    const auto differs_in = [&](auto member) {
      return overrider_of(optimizer, member) != overrider_of(heir, member);
    };
    return differs_in(&optim::Optimizer::save) && differs_in(&optim::Optimizer::load);
  };
  return differs_from(BareHeir()) && differs_from(Heir<optim::AdamW, optim::AdamWOptions>()) &&
         differs_from(Heir<optim::Adam, optim::AdamOptions>()) &&
         differs_from(Heir<optim::SGD, optim::SGDOptions>()) &&
         differs_from(Heir<optim::RMSprop, optim::RMSpropOptions>()) &&
         differs_from(Heir<optim::Adagrad, optim::AdagradOptions>()) &&
         differs_from(Heir<optim::LBFGS, optim::LBFGSOptions>());
}

int state_tensors_for(optim::OptimizerOptions& options) {
  if (auto* adamw = exactly<optim::AdamWOptions>(options)) return adamw->amsgrad() ? 3 : 2;
  if (auto* adam = exactly<optim::AdamOptions>(options)) return adam->amsgrad() ? 3 : 2;
  if (auto* sgd = exactly<optim::SGDOptions>(options)) return sgd->momentum() != 0 ? 1 : 0;
  if (auto* rms = exactly<optim::RMSpropOptions>(options)) {
    return 1 + (rms->momentum() > 0 ? 1 : 0) + (rms->centered() ? 1 : 0);
  }
  return exactly<optim::AdagradOptions>(options) != nullptr ||
                 exactly<MuonOptions>(options) != nullptr
             ? 1
             : 0;
}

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
  if (optimizer == "SGD" || optimizer == "Muon") return std::make_unique<optim::SGDParamState>();
  if (optimizer == "RMSprop") return std::make_unique<optim::RMSpropParamState>();
  return std::make_unique<optim::AdagradParamState>();
}

}  // namespace muster::detail

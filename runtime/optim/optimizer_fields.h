#pragma once

#include <torch/optim.h>

#include <muster/muon.h>
#include <muster/optimizer.h>
#include <memory>
#include <string_view>

// The fields of LibTorch's optimizers and of Muon by name, for those whose state has its
// parameter's shape.
namespace muster::detail {

template <typename Derived, typename Base>
Derived* exactly(Base& object) {
  return typeid(object) == typeid(Derived) ? static_cast<Derived*>(&object) : nullptr;
}

/// The optimizer that a prepared one drives, or else itself.
template <typename Stock>
Stock& unwrapped(Stock& optimizer) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): no optimizer is a temporary.
  if (typeid(optimizer) != typeid(Optimizer)) return optimizer;
  return static_cast<const Optimizer&>(optimizer).unwrap();
}

/// Whether an optimizer is one of these, and not derived from one.
inline bool is_stock(const std::type_info& type) {
  namespace optim = torch::optim;
  return type == typeid(optim::AdamW) || type == typeid(optim::Adam) ||
         type == typeid(optim::SGD) || type == typeid(optim::RMSprop) ||
         type == typeid(optim::Adagrad) || type == typeid(Muon);
}

/// Whether its class, or a base other than LibTorch's, overrides both `save` and `load`.
bool has_own_serialization(const torch::optim::Optimizer& optimizer);

/// Calls `visit(name, field)`. Returns the optimizer's name, which is empty for any other.
template <typename Visit>
std::string_view visit_options(torch::optim::OptimizerOptions& any, const Visit& visit) {
  namespace optim = torch::optim;
  const auto common = [&](auto& options) {
    visit("lr", options.lr());
    visit("weight_decay", options.weight_decay());
    if constexpr (requires { options.eps(); }) visit("eps", options.eps());
    if constexpr (requires { options.momentum(); }) visit("momentum", options.momentum());
    if constexpr (requires { options.betas(); }) {
      visit("betas", options.betas());
      visit("amsgrad", options.amsgrad());
    }
  };
  if (auto* options = exactly<optim::AdamWOptions>(any)) {
    common(*options);
    return "AdamW";
  }
  if (auto* options = exactly<optim::AdamOptions>(any)) {
    common(*options);
    return "Adam";
  }
  if (auto* options = exactly<optim::SGDOptions>(any)) {
    common(*options);
    visit("dampening", options->dampening());
    visit("nesterov", options->nesterov());
    return "SGD";
  }
  if (auto* options = exactly<optim::RMSpropOptions>(any)) {
    common(*options);
    visit("alpha", options->alpha());
    visit("centered", options->centered());
    return "RMSprop";
  }
  if (auto* options = exactly<optim::AdagradOptions>(any)) {
    common(*options);
    visit("lr_decay", options->lr_decay());
    visit("initial_accumulator_value", options->initial_accumulator_value());
    return "Adagrad";
  }
  if (auto* options = exactly<MuonOptions>(any)) {
    common(*options);
    visit("nesterov", options->nesterov());
    visit("ns_coefficients", options->ns_coefficients());
    visit("ns_steps", options->ns_steps());
    visit("match_rms_adamw", options->match_rms_adamw());
    return "Muon";
  }
  return {};
}

struct StateFields {
  /// Null if it counts none.
  std::int64_t* step = nullptr;
  /// Some may be undefined.
  std::vector<std::pair<std::string_view, at::Tensor*>> tensors;
};

/// How many tensors of state each parameter of a group gets. 0 for the options of any other.
int state_tensors_for(torch::optim::OptimizerOptions& options);
/// Empty for the state of any other optimizer.
std::optional<StateFields> fields_of(torch::optim::OptimizerParamState& state);
/// For a name that `visit_options` has returned.
std::unique_ptr<torch::optim::OptimizerParamState> make_state(std::string_view optimizer);

}  // namespace muster::detail

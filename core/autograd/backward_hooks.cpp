#include "core/autograd/backward_hooks.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "core/autograd/unshared.h"
#include "core/tensor/operator_call.h"

namespace muster::core {
namespace {

namespace autograd = torch::autograd;

/// A `shared_ptr` or an `intrusive_ptr`, depending on the version of LibTorch.
using NodePointer = decltype(autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

/// Runs before a parameter's accumulator, and leaves it nothing to accumulate.
class Diversion final : public autograd::FunctionPreHook {
 public:
  /// `take` is called for as long as `owner` lives.
  Diversion(std::weak_ptr<void> owner, std::function<void(const NewGradient&)> take)
      : owner_(std::move(owner)), take_(std::move(take)) {}

  bool accept_factor(double factor) {
    factor_ = factor;
    return !owner_.expired();
  }

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    const double factor = std::exchange(factor_, 1);
    const std::shared_ptr<void> owner = owner_.lock();
    if (!owner) return gradients;
    const bool is_unshared = has_one_holder(gradients.front());
    take_({gradients.front(), factor, is_unshared});
    return autograd::variable_list(1);
  }

 private:
  std::weak_ptr<void> owner_;
  std::function<void(const NewGradient&)> take_;
  double factor_ = 1;
};

/// The listener's own work is neither recorded by autograd nor intercepted.
class ListenerScope {
  c10::NoGradGuard no_grad_;
  NoInterception no_interception_;
};

}  // namespace

bool in_backward_pass() { return autograd::get_current_graph_task_id() != -1; }

bool pass_is_unlimited() {
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  return wanted == nullptr || wanted->empty();
}

bool pass_accumulates() {
  if (pass_is_unlimited()) return true;
  // This is asked for each parameter, and the answer takes a walk through the graph.
  thread_local std::pair<int, bool> known = {-1, true};
  if (const int pass = autograd::get_current_graph_task_id(); pass != known.first) {
    known = {pass, std::ranges::none_of(
                       *autograd::get_current_graph_task_exec_info(),
                       [](const auto& node) { return node.second.captures_ != nullptr; })};
  }
  return known.second;
}

bool leave_factor_to_listener(const at::Tensor& parameter, double factor) {
  const NodePointer accumulator = autograd::impl::try_get_grad_accumulator(parameter);
  if (!accumulator || accumulator->pre_hooks().empty()) return false;
  auto* diversion = dynamic_cast<Diversion*>(accumulator->pre_hooks().front().get());
  return diversion != nullptr && diversion->accept_factor(factor);
}

struct BackwardHooks::State : std::enable_shared_from_this<State> {
  BackwardListener* listener = nullptr;
  std::vector<at::Tensor> parameters;
  /// A parameter refers to its accumulator weakly, so the hook lasts only while we hold this.
  std::vector<NodePointer> accumulators;
  /// Alive while a pass is under way.
  std::weak_ptr<void> pass;
  std::set<int> graphs_seen;

  std::shared_ptr<void> start() {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].requires_grad() &&
          autograd::impl::try_get_grad_accumulator(parameters[i]) != accumulators[i]) {
        fail(
            "a parameter was replaced, or changed its type or device, after prepare(), so its "
            "gradient would not be shared among the ranks; call to() and torch::load() before "
            "prepare()");
      }
    }
    graphs_seen.clear();
    const ListenerScope scope;
    listener->backward_started();
    auto token = std::make_shared<bool>();
    pass = token;
    return token;
  }

  void finish() {
    pass.reset();
    const ListenerScope scope;
    listener->backward_finished();
  }

  void take(std::size_t index, const NewGradient& gradient) {
    if (!parameters[index].requires_grad()) return;
    if (pass.expired()) {
      autograd::Engine::get_default_engine().queue_callback(
          [self = shared_from_this(), token = start()] { self->finish(); });
    }
    const ListenerScope scope;
    if (graphs_seen.insert(autograd::get_current_graph_task_id()).second) {
      listener->gradients_expected(trainable_in_this_graph());
    }
    listener->gradient_arrived(index, gradient);
  }

  std::vector<std::size_t> trainable_in_this_graph() const {
    const auto* nodes = autograd::get_current_graph_task_nodes_in_graph();
    std::vector<std::size_t> found;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].requires_grad() && nodes->contains(accumulators[i].get())) {
        found.push_back(i);
      }
    }
    return found;
  }
};

BackwardHooks::BackwardHooks(const std::vector<at::Tensor>& parameters, BackwardListener& listener)
    : state_(std::make_shared<State>()) {
  state_->listener = &listener;
  state_->parameters = parameters;
  state_->accumulators.resize(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i];
    if (!can_train(parameter)) continue;
    const bool was_trainable = parameter.requires_grad();
    parameter.set_requires_grad(true);
    state_->accumulators[i] = autograd::impl::grad_accumulator(parameter);
    parameter.set_requires_grad(was_trainable);
    state_->accumulators[i]->add_pre_hook(std::make_unique<Diversion>(
        state_,
        [state = state_.get(), i](const NewGradient& gradient) { state->take(i, gradient); }));
  }
}

BackwardHooks::~BackwardHooks() = default;

std::shared_ptr<void> BackwardHooks::start() { return state_->start(); }
void BackwardHooks::finish() { state_->finish(); }

}  // namespace muster::core

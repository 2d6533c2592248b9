#include "core/autograd/engine.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <mutex>
#include <unordered_set>

#include "core/autograd/backward_hooks.h"
#include "core/tensor/tensor_keys.h"

namespace muster::core {
namespace {

thread_local const SavedTensorScope::MakeHooks* current_saved_hooks = nullptr;

/// `wanted` is empty unless `backward` was given `inputs`.
std::vector<at::Tensor> leaves_of(const torch::autograd::edge_list& roots,
                                  const torch::autograd::edge_list& wanted) {
  std::vector<torch::autograd::Node*> pending;
  std::unordered_set<const void*> seen;
  const auto follow = [&](const torch::autograd::edge_list& edges) {
    for (const torch::autograd::Edge& edge : edges) {
      if (edge.function && seen.insert(edge.function.get()).second) {
        pending.push_back(edge.function.get());
      }
    }
  };
  follow(wanted.empty() ? roots : wanted);
  std::vector<at::Tensor> leaves;
  while (!pending.empty()) {
    torch::autograd::Node* node = pending.back();
    pending.pop_back();
    if (typeid(*node) == typeid(torch::autograd::AccumulateGrad)) {
      leaves.push_back(static_cast<torch::autograd::AccumulateGrad*>(node)->variable);
    }
    if (wanted.empty()) follow(node->next_edges());
  }
  return leaves;
}

class WatchedEngine final : public torch::autograd::Engine {
 public:
  /// Makes it the default one. It is never destroyed: passes may still run while the process exits.
  static WatchedEngine& installed() {
    static WatchedEngine* const engine = [] {
      auto* made = new WatchedEngine;
      torch::autograd::set_default_engine_stub([]() -> Engine& { return installed(); });
      return made;
    }();
    return *engine;
  }

  void add(std::weak_ptr<BackwardWatcher::Take> watcher) {
    const std::scoped_lock lock(watchers_mutex_);
    std::erase_if(watchers_, [](const auto& each) { return each.expired(); });
    watchers_.push_back(std::move(watcher));
  }

  torch::autograd::variable_list execute(const torch::autograd::edge_list& roots,
                                         const torch::autograd::variable_list& inputs,
                                         bool keep_graph, bool create_graph, bool accumulate_grad,
                                         const torch::autograd::edge_list& outputs) override {
    const auto run = [&](double factor) {
      torch::autograd::variable_list seeds = inputs;
      for (at::Tensor& seed : seeds) {
        if (factor != 1 && seed.defined()) seed = seed.mul(factor);
      }
      // What autograd has saved still carries the autocast of the forward pass.
      const c10::impl::ExcludeDispatchKeyGuard as_recorded(kPrecisionKeys);
      return get_base_engine().execute(roots, seeds, keep_graph, create_graph, accumulate_grad,
                                       outputs);
    };
    const auto watchers = live_watchers();
    if (!accumulate_grad || in_backward_pass() || watchers.empty()) return run(1);
    const BackwardCall call{leaves_of(roots, outputs), run};
    for (const auto& take : watchers) {
      if ((*take)(call)) return {};
    }
    return run(1);
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    const bool has_hooks = current_saved_hooks != nullptr && *current_saved_hooks;
    return has_hooks ? (*current_saved_hooks)() : nullptr;
  }

 private:
  std::vector<std::shared_ptr<BackwardWatcher::Take>> live_watchers() {
    const std::scoped_lock lock(watchers_mutex_);
    std::vector<std::shared_ptr<BackwardWatcher::Take>> alive;
    for (const auto& watcher : watchers_) {
      if (auto held = watcher.lock()) alive.push_back(std::move(held));
    }
    return alive;
  }

  std::mutex watchers_mutex_;
  std::vector<std::weak_ptr<BackwardWatcher::Take>> watchers_;
};

}  // namespace

BackwardWatcher::BackwardWatcher(Take take) : take_(std::make_shared<Take>(std::move(take))) {
  WatchedEngine::installed().add(take_);
}

SavedTensorScope::SavedTensorScope(MakeHooks make)
    : make_(std::move(make)), outer_(current_saved_hooks) {
  WatchedEngine::installed();
  current_saved_hooks = &make_;
}

SavedTensorScope::~SavedTensorScope() { current_saved_hooks = outer_; }

}  // namespace muster::core

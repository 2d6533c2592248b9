#include "core/autograd/engine.h"

#include <ATen/ops/zeros_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <atomic>
#include <mutex>
#include <unordered_set>

#include "core/autograd/backward_hooks.h"
#include "core/tensor/tensor_keys.h"

namespace muster::core {
namespace {

thread_local const SavedTensorScope::MakeHooks* current_saved_hooks = nullptr;

/// See `take_backward`.
thread_local const std::function<void(const BackwardCall&)>* next_taker = nullptr;
/// Not by thread, since a device's nodes run on another.
std::atomic<int> muted_losses = 0;

using torch::autograd::Node;
using Nodes = std::vector<Node*>;

/// `wanted` is empty unless `backward` was given `inputs`.
std::vector<at::Tensor> leaves_of(const torch::autograd::edge_list& roots,
                                  const torch::autograd::edge_list& wanted) {
  std::vector<at::Tensor> leaves;
  for (Node* node : reached_from(wanted.empty() ? roots : wanted, wanted.empty())) {
    if (typeid(*node) == typeid(torch::autograd::AccumulateGrad)) {
      leaves.push_back(static_cast<torch::autograd::AccumulateGrad*>(node)->variable);
    }
  }
  return leaves;
}

struct CollectiveMark final : torch::autograd::FunctionPostHook {
  /// While there is none, no graph needs to be searched.
  static inline std::atomic<int> alive = 0;

  CollectiveMark() { ++alive; }
  ~CollectiveMark() override { --alive; }
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& outputs,
                                     const std::vector<at::Tensor>& /*inputs*/) override {
    return outputs;
  }
};

bool is_collective(const Node* node) {
  return std::ranges::any_of(node->post_hooks(), [](const auto& hook) {
    return dynamic_cast<const CollectiveMark*>(hook.get()) != nullptr;
  });
}

struct SendZeros final : torch::autograd::FunctionPostHook {
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& outputs,
                                     const std::vector<at::Tensor>& /*inputs*/) override {
    std::vector<at::Tensor> zeros = outputs;
    for (at::Tensor& output : zeros) {
      if (output.defined()) output = at::zeros_like(output);
    }
    return zeros;
  }
};

/// While it lives, the nodes that no collective sends gradients to give zeros. They still run,
/// since under FSDP their use of a weight is collective.
class MutedLoss {
 public:
  explicit MutedLoss(const torch::autograd::edge_list& roots) {
    const Nodes all = reached_from(roots);
    torch::autograd::edge_list from_collectives;
    for (const Node* node : all) {
      if (is_collective(node)) {
        std::ranges::copy(node->next_edges(), std::back_inserter(from_collectives));
      }
    }
    const Nodes below = reached_from(from_collectives);
    const std::unordered_set<const Node*> hear_of_others(below.begin(), below.end());
    for (Node* node : all) {
      if (is_collective(node) || hear_of_others.contains(node)) continue;
      hooks_.emplace_back(node, node->add_post_hook(std::make_unique<SendZeros>()));
    }
    ++muted_losses;
  }
  MutedLoss(const MutedLoss&) = delete;
  MutedLoss& operator=(const MutedLoss&) = delete;
  ~MutedLoss() {
    --muted_losses;
    for (const auto& [node, key] : hooks_) node->del_post_hook(key);
  }

 private:
  std::vector<std::pair<Node*, std::uintptr_t>> hooks_;
};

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
      std::optional<MutedLoss> muted;
      if (factor == 0) muted.emplace(roots);
      // What autograd has saved still carries the autocast of the forward pass.
      const c10::impl::ExcludeDispatchKeyGuard as_recorded(kPrecisionKeys);
      return get_base_engine().execute(roots, seeds, keep_graph, create_graph, accumulate_grad,
                                       outputs);
    };
    const auto watchers = live_watchers();
    const auto* const taker = std::exchange(next_taker, nullptr);
    if (in_backward_pass() || (watchers.empty() && taker == nullptr)) return run(1);
    const auto has_collectives = [&] {
      return CollectiveMark::alive > 0 && std::ranges::any_of(reached_from(roots), is_collective);
    };
    const BackwardCall call{leaves_of(roots, outputs), accumulate_grad, run, has_collectives,
                            create_graph ? torch::autograd::edge_list() : roots};
    if (taker != nullptr) {
      (*taker)(call);
      return {};
    }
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

Nodes reached_from(const torch::autograd::edge_list& edges, bool goes_on) {
  Nodes nodes;
  std::unordered_set<const Node*> seen;
  const auto follow = [&](const torch::autograd::edge_list& next) {
    for (const torch::autograd::Edge& edge : next) {
      if (edge.function && seen.insert(edge.function.get()).second) {
        nodes.push_back(edge.function.get());
      }
    }
  };
  follow(edges);
  for (std::size_t done = 0; goes_on && done < nodes.size();) follow(nodes[done++]->next_edges());
  return nodes;
}

void take_backward(const std::vector<at::Tensor>& roots, const std::vector<at::Tensor>& gradients,
                   const std::function<void(const BackwardCall&)>& take) {
  WatchedEngine::installed();
  const auto restore = c10::make_scope_exit([] { next_taker = nullptr; });
  next_taker = &take;
  torch::autograd::backward(roots, gradients);
}

void mark_as_collective(const at::Tensor& result) {
  if (result.grad_fn()) result.grad_fn()->add_post_hook(std::make_unique<CollectiveMark>());
}

bool loss_is_muted() { return muted_losses > 0; }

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

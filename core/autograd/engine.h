#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <functional>
#include <memory>
#include <vector>

// LibTorch asks its default autograd engine to run each backward pass, and for the hooks of each
// tensor that autograd saves. Muster's engine answers both, and leaves the work to LibTorch's own.
namespace muster::core {

/// A call of `backward` or of `torch::autograd::grad`, made outside any other backward pass.
struct BackwardCall {
  /// The tensors that it will give a gradient, each once.
  std::vector<at::Tensor> leaves;
  /// Whether it adds to their gradients. If not, it returns them, and no watcher may run it.
  bool accumulates;
  /// Runs it, as for a loss that is multiplied by the argument. With 0 the loss adds nothing, even
  /// if it is no number, and what other ranks send through the graph's collectives still arrives.
  std::function<void(double)> run;
  /// Whether the graph has a node that was given to `mark_as_collective`.
  std::function<bool()> has_collectives;
  /// Where the graph starts. Empty if the pass is itself recorded, or is made of several.
  torch::autograd::edge_list roots{};
};

/// Hands `take` the backward pass from these tensors to run, and offers it to no watcher.
void take_backward(const std::vector<at::Tensor>& roots, const std::vector<at::Tensor>& gradients,
                   const std::function<void(const BackwardCall&)>& take);

/// These nodes and, if `goes_on`, all that they send gradients to. Each comes once.
std::vector<torch::autograd::Node*> reached_from(const torch::autograd::edge_list& edges,
                                                 bool goes_on = true);

/// For a result in whose backward pass the ranks exchange gradients.
void mark_as_collective(const at::Tensor& result);
/// Whether a pass is being run with the factor 0, so that all its gradients come from other ranks.
bool loss_is_muted();

/// While it lives, it is offered the backward passes of all threads.
class BackwardWatcher {
 public:
  /// Returns whether it has run the call.
  using Take = std::function<bool(const BackwardCall&)>;

  explicit BackwardWatcher(Take take);

 private:
  std::shared_ptr<Take> take_;
};

/// While it lives, each tensor that autograd saves on this thread goes to hooks made by `make`.
/// An empty function suspends an outer scope.
class SavedTensorScope {
 public:
  using MakeHooks = std::function<std::unique_ptr<torch::autograd::SavedVariableHooks>()>;

  explicit SavedTensorScope(MakeHooks make);
  SavedTensorScope(const SavedTensorScope&) = delete;
  SavedTensorScope& operator=(const SavedTensorScope&) = delete;
  ~SavedTensorScope();

 private:
  MakeHooks make_;
  const MakeHooks* outer_;
};

}  // namespace muster::core

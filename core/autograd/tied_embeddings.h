#pragma once

#include <torch/csrc/autograd/function.h>

#include <functional>
#include <memory>
#include <vector>

namespace muster::core {

/// An embedding's gradient is a table of zeros with a few rows set. If its weight is a head too,
/// autograd makes that table only to add it to the head's. While the result lives, the rows go
/// straight into the head's gradient, for large weights on the CPU.
[[nodiscard]] std::shared_ptr<void> spare_tables_of_tied_embeddings(
    const std::vector<torch::autograd::Edge>& roots);

/// A tied weight's gradient is complete only when the pass reaches its embedding. So a head that
/// has less to keep than its own gradient makes that just before, when the activations have gone.
class LateGradient final : public torch::autograd::Node {
 public:
  /// A `shared_ptr` or an `intrusive_ptr`, depending on the version of LibTorch.
  using NodePointer = decltype(torch::autograd::Edge::function);

  /// Null unless `input` comes from a lookup in `weight`.
  static NodePointer for_head(const at::Tensor& input, const at::Tensor& weight);

  explicit LateGradient(std::uint64_t turn) : Node(turn) {}

  /// Goes on that edge of the head's node.
  static void insert(const NodePointer& late, const at::Tensor& result, std::size_t edge,
                     const at::Tensor& weight);
  /// For this pass, in which the head then gives no gradient.
  void make_with(std::function<at::Tensor()> make) { make_ = std::move(make); }

  std::string name() const override { return "LateGradient"; }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& given) override;

  std::function<at::Tensor()> make_;
};

}  // namespace muster::core

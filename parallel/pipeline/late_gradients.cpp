#include "parallel/pipeline/late_gradients.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <ranges>

#include "core/autograd/engine.h"

namespace muster::pp {

/// `input` times a weight or its transpose.
struct Product : torch::CustomClassHolder {
  at::Tensor weight;
  bool is_transposed = false;
  at::Tensor input;
  at::Tensor gradient;
};

namespace {

namespace autograd = torch::autograd;

struct WeightGradient : autograd::Function<WeightGradient> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& weight,
                            const c10::intrusive_ptr<Product>& product) {
    context->saved_data["product"] = c10::IValue::make_capsule(product);
    return at::empty({}, at::device(weight.device()));
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& /*unused*/) {
    auto& product = static_cast<Product&>(*context->saved_data["product"].toCapsule());
    const at::Tensor input = std::exchange(product.input, {});
    const at::Tensor gradient = std::exchange(product.gradient, {});
    return {product.is_transposed ? gradient.t().mm(input) : input.t().mm(gradient), {}};
  }
};

/// Null unless the edge leads to a parameter through nothing but transposes and casts.
c10::intrusive_ptr<Product> product_with(const autograd::Edge& edge) {
  auto product = c10::make_intrusive<Product>();
  for (autograd::Node* node = edge.function.get(); node != nullptr;
       node = node->next_edge(0).function.get()) {
    if (const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(node)) {
      product->weight = leaf->variable;
      const bool is_plain =
          leaf->variable.is_floating_point() && leaf->variable.layout() == at::kStrided &&
          leaf->variable.device() == edge.function->input_metadata(edge.input_nr).device();
      return is_plain ? product : nullptr;
    }
    const bool transposes = node->name() == "TBackward0";
    const bool has_hooks = !node->pre_hooks().empty() || !node->post_hooks().empty() ||
                           !node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty();
    if (has_hooks || (!transposes && node->name() != "ToCopyBackward0")) break;
    product->is_transposed ^= transposes;
  }
  return nullptr;
}

}  // namespace

struct LateGradients::Products {
  /// The threads of several devices may add to it.
  std::mutex mutex;
  /// In the order of the backward pass.
  std::vector<c10::intrusive_ptr<Product>> list;
};

namespace {

class KeepOperands final : public autograd::FunctionPreHook {
 public:
  /// `input` belongs to the node that has this hook.
  KeepOperands(std::shared_ptr<LateGradients::Products> products,
               c10::intrusive_ptr<Product> product, autograd::SavedVariable& input)
      : products_(std::move(products)), product_(std::move(product)), input_(input) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    if (!gradients.front().defined()) return gradients;
    product_->gradient = gradients.front();
    // The node has no more need of it, and must not have it recomputed again.
    product_->input = std::exchange(input_, {}).unpack();
    const std::scoped_lock lock(products_->mutex);
    products_->list.push_back(std::move(product_));
    return gradients;
  }

 private:
  std::shared_ptr<LateGradients::Products> products_;
  c10::intrusive_ptr<Product> product_;
  autograd::SavedVariable& input_;
};

}  // namespace

LateGradients::LateGradients(const std::vector<at::Tensor>& roots)
    : products_(std::make_shared<Products>()) {
  // They keep the nodes alive that are still to be looked at.
  autograd::edge_list cut;
  const auto defer = [&](autograd::Node& node, std::size_t edge, autograd::SavedVariable& input,
                         at::Layout layout) {
    auto product = layout == at::kStrided ? product_with(node.next_edge(edge)) : nullptr;
    if (!product) return;
    node.add_pre_hook(std::make_unique<KeepOperands>(products_, std::move(product), input));
    cut.push_back(std::exchange(node.next_edges()[edge], {}));
  };
  autograd::edge_list edges;
  for (const at::Tensor& root : roots) edges.push_back(autograd::impl::gradient_edge(root));
  for (autograd::Node* node : core::reached_from(edges)) {
    if (auto* plain = dynamic_cast<autograd::generated::MmBackward0*>(node)) {
      defer(*node, 1, plain->self_, plain->self_layout);
    } else if (auto* biased = dynamic_cast<autograd::generated::AddmmBackward0*>(node);
               biased != nullptr && biased->alpha.equal(1)) {
      defer(*node, 2, biased->mat1_, biased->mat1_layout);
    }
  }
}

std::vector<at::Tensor> LateGradients::take_roots() {
  const c10::AutoGradMode with_graph(true);
  std::vector<at::Tensor> roots;
  // The engine starts with the latest.
  for (const auto& product : std::views::reverse(products_->list)) {
    roots.push_back(WeightGradient::apply(product->weight, product));
  }
  products_->list.clear();
  return roots;
}

}  // namespace muster::pp

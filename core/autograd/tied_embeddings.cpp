#include "core/autograd/tied_embeddings.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <map>

#include "core/autograd/engine.h"
#include "core/autograd/unshared.h"

namespace muster::core {
namespace {

using Lookup = torch::autograd::generated::EmbeddingBackward0;

constexpr std::int64_t kSmallestTable = std::int64_t{1} << 18;

/// One weight's gradient in a pass. A head's is held back for the lookups that have yet to run, and
/// the last of them hands it on. Autograd itself would add their rows to a copy.
struct TiedGradient {
  std::vector<Lookup*> waiting;
  at::Tensor held{};

  /// Returns what the node is to give in its place.
  at::Tensor take(const torch::autograd::Node* node, const at::Tensor& given) {
    if (std::erase(waiting, node) > 0) {
      if (!held.defined()) return given;
      if (given.defined()) held.add_(given);
      return waiting.empty() ? std::move(held) : at::Tensor();
    }
    if (waiting.empty() || held.defined() || !has_one_holder(given) || !given.is_contiguous() ||
        given._is_zerotensor()) {
      return given;
    }
    for (Lookup* lookup : waiting) lookup->sparse = true;
    held = given;
    return {};
  }
};

struct OnEdgeToTable final : torch::autograd::FunctionPostHook {
  OnEdgeToTable(const torch::autograd::Node* its_node, std::size_t its_edge,
                std::shared_ptr<TiedGradient> its_gradient)
      : node(its_node), edge(its_edge), gradient(std::move(its_gradient)) {}

  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& outputs,
                                     const std::vector<at::Tensor>& /*inputs*/) override {
    at::Tensor own = gradient->take(node, outputs[edge]);
    std::vector<at::Tensor> changed = outputs;
    changed[edge] = std::move(own);
    return changed;
  }

  const torch::autograd::Node* node;
  std::size_t edge;
  std::shared_ptr<TiedGradient> gradient;
};

/// Null unless the node looks rows up in a parameter, and has a sparse form of that.
const torch::autograd::Node* table_of(const torch::autograd::Node& node) {
  if (typeid(node) != typeid(Lookup)) return nullptr;
  const auto& lookup = static_cast<const Lookup&>(node);
  const auto* table =
      dynamic_cast<const torch::autograd::AccumulateGrad*>(node.next_edge(0).function.get());
  const bool is_worth_it = table != nullptr && table->variable.is_cpu() &&
                           table->variable.scalar_type() == at::kFloat &&
                           table->variable.numel() >= kSmallestTable;
  return is_worth_it && !lookup.sparse && !lookup.scale_grad_by_freq ? table : nullptr;
}

template <typename Pointer, typename Late = LateGradient>
Pointer make_late(std::uint64_t turn) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<typename Pointer::element_type>>) {
    return std::make_shared<Late>(turn);
  } else {
    return c10::make_intrusive<Late>(turn);
  }
}

}  // namespace

std::shared_ptr<void> spare_tables_of_tied_embeddings(
    const std::vector<torch::autograd::Edge>& roots) {
  const std::vector<torch::autograd::Node*> nodes = reached_from(roots);
  std::map<const torch::autograd::Node*, std::vector<Lookup*>> lookups;
  for (torch::autograd::Node* node : nodes) {
    if (const auto* table = table_of(*node)) lookups[table].push_back(static_cast<Lookup*>(node));
  }
  if (lookups.empty()) return nullptr;
  std::map<const torch::autograd::Node*, std::shared_ptr<TiedGradient>> gradients;
  for (const auto& [table, its_lookups] : lookups) {
    gradients[table] = std::make_shared<TiedGradient>(TiedGradient{its_lookups});
  }
  std::vector<std::pair<torch::autograd::Node*, std::uintptr_t>> hooks;
  for (torch::autograd::Node* node : nodes) {
    for (std::size_t edge = 0; edge < node->num_outputs(); ++edge) {
      const auto found = gradients.find(node->next_edge(edge).function.get());
      if (found == gradients.end()) continue;
      hooks.emplace_back(
          node, node->add_post_hook(std::make_unique<OnEdgeToTable>(node, edge, found->second)));
    }
  }
  return {nullptr, [roots, hooks, lookups](void* /*unused*/) {
            for (const auto& [node, key] : hooks) node->del_post_hook(key);
            for (const auto& [table, its_lookups] : lookups) {
              for (Lookup* lookup : its_lookups) lookup->sparse = false;
            }
          }};
}

LateGradient::NodePointer LateGradient::for_head(const at::Tensor& input,
                                                 const at::Tensor& weight) {
  const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(weight);
  if (!accumulator || !input.grad_fn()) return nullptr;
  for (const torch::autograd::Node* node : reached_from({{input.grad_fn(), 0}})) {
    // Of the nodes that are ready, the engine runs the one that was made last.
    if (table_of(*node) == accumulator.get()) {
      return make_late<NodePointer>(node->sequence_nr() + 1);
    }
  }
  return nullptr;
}

void LateGradient::insert(const NodePointer& late, const at::Tensor& result, std::size_t edge,
                          const at::Tensor& weight) {
  late->add_input_metadata(weight);
  late->add_next_edge(std::exchange(result.grad_fn()->next_edges().at(edge), {late, 0}));
}

torch::autograd::variable_list LateGradient::apply(torch::autograd::variable_list&& given) {
  const auto make = std::exchange(make_, nullptr);
  if (make && !given.front().defined()) return {make()};
  return std::move(given);
}

}  // namespace muster::core

#include <muster/layers.h>
#include <muster/loss.h>

#include "base/fail.h"
#include "core/model/module_tree.h"
#include "runtime/pipeline/sequential_loss.h"

namespace muster {

Layer make_layer(std::string name, const std::vector<ModuleRef>& modules,
                 std::function<void(TensorMap&)> run) {
  Layer layer{std::move(name), std::move(run)};
  for (const ModuleRef& root : modules) {
    const core::ModuleTree tree(root);
    for (const core::ModuleTree* module : tree.modules()) {
      for (const auto& [path, parameter] : module->parameters) {
        layer.tensors.push_back(parameter);
        if (parameter.dim() < 2 || module->class_name.starts_with("Embedding")) continue;
        layer.cost += static_cast<double>(parameter.numel());
      }
      for (const auto& [path, buffer] : module->buffers) layer.tensors.push_back(buffer);
    }
  }
  return layer;
}

Layers layers_of(const torch::nn::Sequential& model,
                 std::function<at::Tensor(const at::Tensor&, const at::Tensor&)> loss) {
  Layers layers;
  const auto children = model->named_children();
  for (std::size_t i = 0; i < children.size(); ++i) {
    layers.list.push_back(make_layer(
        children[i].key(), {children[i].value()}, [model = model.ptr(), i](TensorMap& values) {
          const auto given = values.find(i == 0 ? "input" : "output");
          if (given == values.end()) fail("the batch of a Sequential's pipeline needs an 'input'");
          values["output"] = model->begin()[static_cast<std::ptrdiff_t>(i)].forward(given->second);
        }));
  }
  layers.list.push_back({"loss", detail::SequentialLoss{std::move(loss)}});
  layers.weigh = [](const TensorMap& inputs) {
    const auto target = inputs.find("target");
    if (target != inputs.end() && target->second.scalar_type() == at::kLong) {
      return target->second.ne(LinearCrossEntropyOptions().ignore_index).sum().item<double>();
    }
    const auto input = inputs.find("input");
    return input != inputs.end() ? static_cast<double>(input->second.size(0)) : 1;
  };
  return layers;
}

}  // namespace muster

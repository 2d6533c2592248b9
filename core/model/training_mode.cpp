#include "core/model/training_mode.h"

#include <torch/csrc/jit/api/module.h>

namespace muster::core {
namespace {

void set_training(ModuleRef model, bool is_on) {
  model.script() != nullptr ? torch::jit::Module(*model.script()).train(is_on)
                            : const_cast<torch::nn::Module&>(model.get()).train(is_on);
}

}  // namespace

bool start_training(ModuleRef model) {
  if (model.script() != nullptr ? model.script()->is_training() : model.get().is_training()) {
    return false;
  }
  set_training(model, true);
  return true;
}

std::function<void()> start_evaluating(ModuleRef model) {
  // Each comes before those below it, whose modes it sets too.
  std::vector<std::function<void()>> switches;
  if (model.script() != nullptr) {
    for (const torch::jit::Module& module : model.script()->modules()) {
      switches.emplace_back(
          [module, was_on = module.is_training()] { set_training(module, was_on); });
    }
  } else {
    for (const auto& module : model.get().modules()) {
      switches.emplace_back([module, was_on = module->is_training()] { module->train(was_on); });
    }
  }
  set_training(model, false);
  return [switches] {
    for (const auto& switch_back : switches) switch_back();
  };
}

}  // namespace muster::core

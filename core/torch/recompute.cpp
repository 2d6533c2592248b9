#include "core/torch/recompute.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/torch/autocast.h"
#include "core/torch/backward_hooks.h"
#include "core/torch/views.h"
#include "settings/fail.h"

namespace muster::core {
namespace {

using torch::autograd::AutogradContext;

/// What a function's results depend on beside its tensors, for one device.
class Conditions {
 public:
  explicit Conditions(c10::Device device)
      : device_(device),
        autocast_(autocast_type(device.type())),
        generator_(at::globalContext().defaultGenerator(device)) {
    const std::scoped_lock lock(generator_.mutex());
    random_state_ = generator_.get_state();
  }

  c10::Device device() const { return device_; }
  void restore() {
    set_autocast_type(device_.type(), autocast_);
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_state(random_state_);
  }

 private:
  c10::Device device_;
  std::optional<c10::ScalarType> autocast_;
  at::Generator generator_;
  at::Tensor random_state_;
};

struct Recipe : torch::CustomClassHolder {
  std::function<Tensors(const Tensors&)> function;
  Tensors buffers;
  /// What they held before the first call, which may read and change them.
  Tensors first_values;
  std::vector<Conditions> conditions;

  void note_device(c10::Device device) {
    if (std::ranges::find(conditions, device, &Conditions::device) == conditions.end()) {
      conditions.emplace_back(device);
    }
  }
};

Tensors values_of(const Tensors& buffers) {
  const c10::NoGradGuard no_grad;
  Tensors values;
  for (const at::Tensor& buffer : buffers) values.push_back(buffer.clone());
  return values;
}

/// Autograd does not notice. A cache that has grown since stays as it is.
void put_back(const Tensors& buffers, const Tensors& values) {
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].sizes() == values[i].sizes()) copy_into(buffers[i].variable_data(), values[i]);
  }
}

Tensors call_again(Recipe& recipe, const Tensors& inputs) {
  std::vector<Conditions> present;
  present.reserve(recipe.conditions.size());
  for (const Conditions& earlier : recipe.conditions) present.emplace_back(earlier.device());
  const auto restore =
      c10::make_scope_exit([&] { std::ranges::for_each(present, &Conditions::restore); });
  std::ranges::for_each(recipe.conditions, &Conditions::restore);
  const at::AutoGradMode with_graph(true);
  return recipe.function(inputs);
}

void propagate(const Tensors& results, const Tensors& gradients) {
  if (results.size() != gradients.size()) {
    fail(
        "a checkpointed function returned {} tensors in the forward pass, and {} in the backward "
        "one",
        gradients.size(), results.size());
  }
  Tensors roots;
  Tensors seeds;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!results[i].requires_grad() || !gradients[i].defined()) continue;
    roots.push_back(results[i]);
    seeds.push_back(gradients[i]);
  }
  // The function may have captured a tensor whose graph the outer pass still needs.
  if (!roots.empty()) torch::autograd::backward(roots, seeds, /*retain_graph=*/true);
}

struct Recomputation : torch::autograd::Function<Recomputation> {
  /// `anchor` needs a gradient, so the function's parameters get theirs even if no input does.
  static Tensors forward(AutogradContext* context, const c10::intrusive_ptr<Recipe>& recipe,
                         const at::Tensor& /*anchor*/, at::TensorList inputs) {
    context->saved_data["recipe"] = c10::IValue::make_capsule(recipe);
    context->save_for_backward(inputs.vec());
    context->set_materialize_grads(false);
    std::vector<std::int64_t> versions;
    for (const at::Tensor& input : inputs) versions.push_back(input._version());
    Tensors results = recipe->function(inputs.vec());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i]._version() == versions[i]) continue;
      fail(
          "a checkpointed function changed an input in place, so it cannot be called again; clone "
          "that input first");
    }
    // Autograd would make this their origin, and one of them may be a parameter.
    for (at::Tensor& result : results) result = result.detach();
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    if (!pass_is_unlimited() || c10::GradMode::is_enabled()) {
      fail(
          "a checkpointed function takes part in a plain backward() only, not in "
          "torch::autograd::grad, with inputs or under create_graph; call it without the "
          "checkpoint there");
    }
    auto& recipe = static_cast<Recipe&>(*context->saved_data["recipe"].toCapsule());
    Tensors inputs = context->get_saved_variables();
    for (at::Tensor& input : inputs) input = input.detach().requires_grad_(input.requires_grad());
    const Tensors present = values_of(recipe.buffers);
    put_back(recipe.buffers, recipe.first_values);
    propagate(call_again(recipe, inputs), gradients);
    put_back(recipe.buffers, present);

    Tensors results(2);
    for (const at::Tensor& input : inputs) results.push_back(input.grad());
    return results;
  }
};

}  // namespace

Tensors call_with_recomputation(std::function<Tensors(const Tensors&)> function,
                                const Tensors& inputs, Tensors buffers) {
  if (!c10::GradMode::is_enabled()) return function(inputs);
  const auto recipe = c10::make_intrusive<Recipe>();
  recipe->function = std::move(function);
  recipe->first_values = values_of(buffers);
  recipe->buffers = std::move(buffers);
  recipe->note_device(c10::kCPU);
  for (const at::Tensor& input : inputs) recipe->note_device(input.device());
  const at::Tensor anchor = at::empty({0}).requires_grad_();
  return Recomputation::apply(recipe, anchor, at::TensorList(inputs));
}

}  // namespace muster::core

#include "core/layout/shard_gradients.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/variable.h>

#include <c10/core/InferenceMode.h>
#include <cmath>
#include <limits>

#include "base/fail.h"
#include "core/layout/sliced_storage.h"
#include "core/tensor/operator_call.h"

namespace muster::core {
namespace {

/// It refers to the parameter weakly, whose gradient may keep the shard alive.
class ShardAutograd final : public torch::autograd::AutogradMeta {
 public:
  ShardAutograd(const at::Tensor& shard, const at::Tensor& parameter, std::string name,
                bool (*is_musters)(const at::Tensor&))
      : AutogradMeta(shard.unsafeGetTensorImpl(), shard.requires_grad()),
        parameter_(parameter.getIntrusivePtr()),
        parameter_name_(std::move(name)),
        is_musters_(is_musters) {}

  const at::Tensor& grad() const override {
    const auto parameter = parameter_.lock();
    if (!parameter.defined() || c10::impl::tls_is_dispatch_key_excluded(kInterceptKey)) {
      return AutogradMeta::grad();
    }
    const at::Tensor& shown = parameter->grad();
    if (shown.defined() && !is_musters_(shown)) {
      fail(
          "the gradient that was assigned to '{}' reaches its shard only at the step; take it from "
          "the model's parameters and not from the optimizer's groups, or clip with "
          "Accelerator::clip_grad_norm_",
          parameter_name_);
    }
    return AutogradMeta::grad();
  }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter_;
  std::string parameter_name_;
  bool (*is_musters_)(const at::Tensor&);
};

}  // namespace

std::optional<double> norm_asked_for(const OperatorCall& call) {
  if (call.name() != "aten::norm" || call.arguments().size() != 2) return std::nullopt;
  const double type = call.arguments()[1].toScalar().toDouble();
  return type > 0 ? std::optional(type) : std::nullopt;
}

at::Tensor norm_of_parts(ProcessGroup& process_group, const at::Tensor& part, double type) {
  const NoInterception own_operators;
  const c10::NoGradGuard no_grad;
  const bool is_largest = std::isinf(type);
  at::Tensor total = at::zeros({}, part.options().dtype(at::kDouble));
  if (part.numel() > 0) {
    total = at::linalg_vector_norm(part, type, std::nullopt, /*keepdim=*/false,
                                   at::promote_types(part.scalar_type(), at::kDouble));
    if (!is_largest) total.pow_(type);
  }
  Collective op = all_reduce("taking the norm of a gradient", total,
                             is_largest ? Reduction::kMax : Reduction::kSum);
  if (total.is_cpu()) {
    process_group.run(std::move(op).between_hosts());
  } else {
    process_group.run_in_stream(std::move(op));
  }
  return (is_largest ? total : total.pow(1 / type)).to(c10::toRealValueType(part.scalar_type()));
}

bool rescales_or_clamps(const OperatorCall& call) {
  const std::string_view name = call.name();
  if (name != "aten::mul_" && name != "aten::div_" && name != "aten::clamp_") return false;
  return std::ranges::none_of(call.arguments().subspan(1), [](const c10::IValue& value) {
    return value.isTensor() && (value.toTensor().dim() > 0 || provider_of(value.toTensor()));
  });
}

std::shared_ptr<ShardGradients> ShardGradients::watch(ProcessGroup& holders,
                                                      const at::Tensor& tensor) {
  if (auto watcher = std::dynamic_pointer_cast<ShardGradients>(provider_of(tensor))) {
    watcher->holders_ = &holders;
    return watcher;
  }
  const c10::Storage& storage = tensor.storage();
  auto watcher = std::make_shared<ShardGradients>(holders, take_memory(storage));
  bind_provider(storage, watcher);
  lend(storage, watcher->memory_.get());
  return watcher;
}

bool ShardGradients::take_over(OperatorCall& call) {
  const c10::IValue self = call.arguments().front();
  if (!self.isTensor() || provider_of(self.toTensor()).get() != this) return false;
  const at::Tensor& part = self.toTensor();
  if (call.name() != "aten::clamp_" && rescales_or_clamps(call)) {
    const c10::IValue& number = call.arguments()[1];
    const c10::Scalar factor = number.isTensor() ? number.toTensor().item() : number.toScalar();
    factors_ += factor.toComplexDouble().real();
  }
  if (slots_.contains(part.unsafeGetTensorImpl()) || part.is_view() ||
      LocalOperators::are_running()) {
    return false;
  }
  std::optional<double> type = norm_asked_for(call);
  // LibTorch takes the infinity norm as `abs().max()`.
  if (holds_magnitudes_ && call.name() == "aten::max" && call.arguments().size() == 1) {
    type = std::numeric_limits<double>::infinity();
  }
  if (type) {
    call.answer({norm_of_parts(*holders_, part, *type)});
    return true;
  }
  if (call.name() != "aten::abs" || call.arguments().size() != 1) return false;
  call.run();
  watch(*holders_, call.result().toTensor())->holds_magnitudes_ = true;
  return true;
}

at::Tensor SpentGradient::make(const at::Tensor& shard, const std::string& name) {
  const c10::InferenceMode ordinary_tensors(false);
  at::Tensor gradient = make_hollow(shard.sizes(), {1}, shard.scalar_type(), shard.device());
  const auto provider = std::make_shared<SpentGradient>(name);
  bind_provider(gradient.storage(), provider);
  hollow_out(gradient.storage(), provider->explanation());
  return gradient;
}

std::shared_ptr<SpentGradient> SpentGradient::of(const at::Tensor& gradient) {
  return gradient.defined() ? std::dynamic_pointer_cast<SpentGradient>(provider_of(gradient))
                            : nullptr;
}

std::string SpentGradient::explanation() const {
  return fmt::format(
      "the backward pass has stepped '{}' and freed its gradient, which can no longer be read, "
      "clipped, added to or used again; follow each backward() by step() and zero_grad() alone, or "
      "leave out --fsdp-step-in-backward",
      name_);
}

void SpentGradient::refuse_use() const { throw Error(explanation()); }

bool SpentGradient::take_over(OperatorCall& call) {
  if (call.name() != "aten::zero_" || !fills_its_storage(call.arguments().front().toTensor())) {
    return false;
  }
  zero();
  call.answer({call.arguments().front()});
  return true;
}

void refuse_outdated_reads(const at::Tensor& shard, const at::Tensor& parameter, std::string name,
                           bool (*is_musters)(const at::Tensor& gradient)) {
  shard.unsafeGetTensorImpl()->set_autograd_meta(
      std::make_unique<ShardAutograd>(shard, parameter, std::move(name), is_musters));
}

}  // namespace muster::core

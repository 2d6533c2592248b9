#include "fsdp/gradient_access.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/variable.h>

#include <bit>
#include <cmath>
#include <limits>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/tensor/operator_call.h"

namespace muster::fsdp {
namespace {

constexpr const char* kStandInExplanation =
    "Under FSDP a gradient is sharded, and is whole only while an operator uses it on the thread "
    "that prepared its model. Use a clone() of it.";

/// The type of a call that asks for a norm of all elements.
std::optional<double> norm_asked_for(const core::OperatorCall& call) {
  if (call.name() != "aten::norm" || call.arguments().size() != 2) return std::nullopt;
  const double type = call.arguments()[1].toScalar().toDouble();
  return type > 0 ? std::optional(type) : std::nullopt;
}

/// Collective. The norm of a tensor of which each rank of a group has a `part`.
at::Tensor norm_of_parts(core::ProcessGroup& process_group, const at::Tensor& part, double type) {
  const core::NoInterception own_operators;
  const c10::NoGradGuard no_grad;
  const bool is_largest = std::isinf(type);
  at::Tensor total = at::zeros({}, part.options().dtype(at::kDouble));
  if (part.numel() > 0) {
    total = at::linalg_vector_norm(part, type, std::nullopt, /*keepdim=*/false,
                                   at::promote_types(part.scalar_type(), at::kDouble));
    if (!is_largest) total.pow_(type);
  }
  core::Collective op = core::all_reduce("taking the norm of a gradient", total,
                                         is_largest ? Reduction::kMax : Reduction::kSum);
  if (total.is_cpu()) {
    process_group.run(std::move(op).between_hosts());
  } else {
    process_group.run_in_stream(std::move(op));
  }
  return (is_largest ? total : total.pow(1 / type)).to(c10::toRealValueType(part.scalar_type()));
}

/// Whether it changes each element of its first argument by single numbers, as clipping does.
bool rescales_or_clamps(const core::OperatorCall& call) {
  const std::string_view name = call.name();
  if (name != "aten::mul_" && name != "aten::div_" && name != "aten::clamp_") return false;
  return std::ranges::none_of(call.arguments().subspan(1), [](const c10::IValue& value) {
    return value.isTensor() && (value.toTensor().dim() > 0 || core::provider_of(value.toTensor()));
  });
}

/// It refers to the parameter weakly, whose stand-in keeps the shard alive.
class ShardAutograd final : public torch::autograd::AutogradMeta {
 public:
  explicit ShardAutograd(const Member& member)
      : AutogradMeta(member.shard.local.unsafeGetTensorImpl(), member.shard.local.requires_grad()),
        parameter_(member.source->tensor.getIntrusivePtr()),
        parameter_name_(member.source->name()) {}

  const at::Tensor& grad() const override {
    const auto parameter = parameter_.lock();
    if (!parameter.defined() || c10::impl::tls_is_dispatch_key_excluded(core::kInterceptKey)) {
      return AutogradMeta::grad();
    }
    const at::Tensor& shown = parameter->grad();
    if (shown.defined() && !std::dynamic_pointer_cast<StandIn>(core::provider_of(shown))) {
      fail(
          "under FSDP the gradient that was assigned to '{}' reaches its shard only at the step; "
          "take it from the model's parameters and not from the optimizer's groups, or clip with "
          "Accelerator::clip_grad_norm_",
          parameter_name_);
    }
    return AutogradMeta::grad();
  }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter_;
  std::string parameter_name_;
};

}  // namespace

void refuse_outdated_reads(const Member& member) {
  member.shard.local.unsafeGetTensorImpl()->set_autograd_meta(
      std::make_unique<ShardAutograd>(member));
}

StandIn::StandIn(const Member& member) : shard_(member.shard), name_(member.source->name()) {}

at::Tensor StandIn::make(const Member& member, const std::shared_ptr<StandIn>& provider) {
  const at::Tensor& parameter = member.source->tensor;
  at::Tensor tensor = core::make_hollow(parameter.sizes(), parameter.strides(),
                                        parameter.scalar_type(), parameter.device());
  core::bind_provider(tensor.storage(), provider);
  core::hollow_out(tensor.storage(), kStandInExplanation);
  return tensor;
}

bool StandIn::take_over(core::OperatorCall& call) {
  const c10::IValue self = call.arguments().front();
  if (!self.isTensor() || core::provider_of(self.toTensor()).get() != this ||
      !core::fills_its_storage(self.toTensor())) {
    return false;
  }
  const at::Tensor& part = shard_.local.grad();
  if (call.name() == "aten::zero_") {
    if (part.defined()) part.zero_();
    was_zeroed_ = true;
    unreduced_.reset();
    call.answer({self});
    return true;
  }
  if (unreduced_.defined() || !part.defined()) {
    call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
      if (!is_written || core::provider_of(tensor).get() != this) return;
      fail(
          "under FSDP the gradient of '{}' cannot be changed once it has been cleared, or while "
          "no_sync() or sync_each_batch keeps it back; change it after the last backward pass",
          name_);
    });
    return false;
  }
  // Clipping needs no more than the shard.
  if (const auto type = norm_asked_for(call)) {
    call.answer({norm_of_parts(*shard_.holders, part, *type).to(self.toTensor().device())});
    return true;
  }
  if (!rescales_or_clamps(call)) return false;
  const auto given = call.arguments().subspan(1);
  c10::Stack stack = core::map_tensors(c10::ArrayRef<c10::IValue>(given.data(), given.size()),
                                       [&](const at::Tensor& number) {
                                         return number.is_cpu() ? number : number.to(part.device());
                                       });
  stack.insert(stack.begin(), part);
  call.op().callBoxed(stack);
  call.answer({self});
  return true;
}

void StandIn::keep(const at::Tensor& part) {
  const core::NoInterception own_operators;
  shard_.local = at::empty({0}, shard_.local.options());
  if (part.defined()) shard_.local.mutable_grad() = part.clone();
  if (unreduced_.defined()) unreduced_ = unreduced_.clone();
}

at::Tensor StandIn::own_part() const {
  const auto [first, count] = shard_.span();
  return whole_.narrow(0, first, count);
}

void StandIn::acquire(const at::Tensor& tensor) {
  if (users_ == 0) {
    const c10::NoGradGuard no_grad;
    // The ranks have unequal parts, which an all-gather cannot join.
    whole_ = shard_.holders->allocate(shard_.layout.count, shard_.local.scalar_type()).zero_();
    if (shard_.local.grad().defined()) own_part().copy_(shard_.local.grad());
    shard_.holders->run_in_stream(core::all_reduce(
        fmt::format("gathering the gradient of '{}'", name_), whole_, Reduction::kSum));
    if (unreduced_.defined()) whole_.add_(unreduced_.view(-1));
    storage_ = tensor.storage();
    core::lend(storage_, whole_.mutable_data_ptr());
  }
  ++users_;
}

void StandIn::release(bool was_written) {
  if (was_written && shard_.local.grad().defined()) {
    const c10::NoGradGuard no_grad;
    shard_.local.grad().copy_(own_part());
  }
  if (--users_ > 0) return;
  core::hollow_out(std::exchange(storage_, {}), kStandInExplanation);
  whole_.reset();
}

std::shared_ptr<ShardGradients> ShardGradients::watch(core::ProcessGroup& process_group,

                                                      const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  auto watcher = std::make_shared<ShardGradients>(process_group, core::take_memory(storage));
  core::bind_provider(storage, watcher);
  core::lend(storage, watcher->memory_.get());
  return watcher;
}

bool ShardGradients::take_over(core::OperatorCall& call) {
  const c10::IValue self = call.arguments().front();
  if (!self.isTensor() || core::provider_of(self.toTensor()).get() != this) return false;
  const at::Tensor& part = self.toTensor();
  if (call.name() != "aten::clamp_" && rescales_or_clamps(call)) {
    const c10::IValue& number = call.arguments()[1];
    const c10::Scalar factor = number.isTensor() ? number.toTensor().item() : number.toScalar();
    factors_ += factor.toComplexDouble().real();
  }
  if (slots_.contains(part.unsafeGetTensorImpl()) || part.is_view()) return false;
  std::optional<double> type = norm_asked_for(call);
  // LibTorch takes the infinity norm as `abs().max()`.
  if (holds_magnitudes_ && call.name() == "aten::max" && call.arguments().size() == 1) {
    type = std::numeric_limits<double>::infinity();
  }
  if (type) {
    call.answer({norm_of_parts(process_group_, part, *type)});
    return true;
  }
  if (call.name() != "aten::abs" || call.arguments().size() != 1) return false;
  call.run();
  watch(process_group_, call.result().toTensor())->holds_magnitudes_ = true;
  return true;
}

void require_same_factors(core::ProcessGroup& process_group, double factors) {
  const auto bits = std::bit_cast<std::size_t>(factors);
  const std::vector<std::size_t> all =
      core::gather_numbers(process_group, "comparing how gradients were rescaled", {bits}).front();
  if (std::ranges::count(all, bits) == std::ssize(all)) return;
  fail(
      "under FSDP the ranks have multiplied their shards of the gradients by different numbers, as "
      "clipping by the norm of a shard does; take the gradients from the model's parameters and "
      "not from the optimizer's groups, or clip with Accelerator::clip_grad_norm_");
}

}  // namespace muster::fsdp

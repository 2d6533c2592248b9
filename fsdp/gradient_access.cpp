#include "fsdp/gradient_access.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <bit>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/layout/shard_gradients.h"
#include "core/tensor/operator_call.h"

namespace muster::fsdp {
namespace {

constexpr const char* kStandInExplanation =
    "Under FSDP a gradient is sharded, and is whole only while an operator uses it on the thread "
    "that prepared its model. Use a clone() of it.";

}  // namespace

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
  if (const auto spent = core::SpentGradient::of(part)) {
    if (call.needs() == core::OperatorCall::Needs::kValues) spent->refuse_use();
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
  if (const auto type = core::norm_asked_for(call)) {
    call.answer({core::norm_of_parts(*shard_.holders, part, *type).to(self.toTensor().device())});
    return true;
  }
  if (!core::rescales_or_clamps(call)) return false;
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
  if (part.defined()) {
    shard_.local.mutable_grad() = core::SpentGradient::of(part) ? part : part.clone();
  }
  if (unreduced_.defined()) unreduced_ = unreduced_.clone();
}

at::Tensor StandIn::own_part() const {
  const auto [first, count] = shard_.span();
  return unsharded_.narrow(0, first, count);
}

void StandIn::acquire(const at::Tensor& tensor) {
  if (const auto spent = core::SpentGradient::of(shard_.local.grad())) spent->refuse_use();
  if (users_ == 0) {
    const c10::NoGradGuard no_grad;
    // The ranks have unequal parts, which an all-gather cannot join.
    unsharded_ = shard_.holders->allocate(shard_.layout.count, shard_.local.scalar_type()).zero_();
    if (shard_.local.grad().defined()) own_part().copy_(shard_.local.grad());
    shard_.holders->run_in_stream(core::all_reduce(
        fmt::format("all-gathering the gradient of '{}'", name_), unsharded_, Reduction::kSum));
    if (unreduced_.defined()) unsharded_.add_(unreduced_.view(-1));
    storage_ = tensor.storage();
    core::lend(storage_, unsharded_.mutable_data_ptr());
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
  unsharded_.reset();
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

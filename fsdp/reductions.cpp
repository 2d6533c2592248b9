#include "fsdp/reductions.h"

#include <ATen/ops/tensor.h>

namespace muster::fsdp {
namespace {

/// More than this many units' whole gradients never wait to be reduced.
constexpr std::size_t kMaxReductionsUnderWay = 1;

bool takes_all_trained(const core::EarlyStep& early_step, const Unit& unit) {
  return std::ranges::all_of(unit, [&](const FlatParameter& flat_param) {
    return std::ranges::all_of(flat_param.members(), [&](const Member& member) {
      return member.source->tensor.requires_grad() ? early_step.takes(member.shard.local)
                                                   : !member.shard.local.grad().defined();
    });
  });
}

}  // namespace

void Reductions::start(std::size_t index, Unit& unit, UnitGradients& gradients,
                       const core::Sync& sync) {
  // A nested pass may come back to a unit, which must then find it stepped.
  if (!under_way_.empty() && under_way_.back().unit == &unit) wait_until_left(0);
  UnitReduction& reduction = under_way_.emplace_back(UnitReduction{&unit, &gradients});
  for (FlatParameterGradients& flat_param : gradients) {
    reduction.works.push_back(flat_param.reduce(sync));
  }
  if (sync.early_step != nullptr && !residency_.is_kept_exact(index) &&
      takes_all_trained(*sync.early_step, unit)) {
    prepare_step(index, reduction, *sync.early_step);
  }
  wait_until_left(kMaxReductionsUnderWay);
}

void Reductions::prepare_step(std::size_t index, UnitReduction& reduction,
                              core::EarlyStep& early_step) {
  residency_.reshard_if_idle(index);
  std::vector<std::uint8_t> flags;
  bool has_writes = false;
  for (std::size_t i = 0; i < reduction.unit->size(); ++i) {
    const FlatParameter& flat_param = (*reduction.unit)[i];
    for (std::size_t member = 0; member < flat_param.members().size(); ++member) {
      flags.push_back((*reduction.gradients)[i].is_used(member));
    }
    has_writes |= rewrites_.has_writes(flat_param);
    reduction.gathers.push_back(flat_param.gathers());
  }
  flags.push_back(has_writes);
  reduction.flags = at::tensor(flags, at::kByte);
  reduction.early_step = &early_step;
  reduction.works.push_back(
      process_group_.start(core::all_reduce("stepping " + reduction.unit->front().unit(),
                                            reduction.flags, Reduction::kMax)
                               .between_hosts()));
}

void Reductions::wait_until_left(std::size_t count) {
  while (under_way_.size() > count) {
    UnitReduction oldest = std::move(under_way_.front());
    under_way_.pop_front();
    std::ranges::for_each(oldest.works, &core::Work::wait);
    if (oldest.early_step != nullptr) step(oldest);
  }
}

void Reductions::step(const UnitReduction& reduction) const {
  const auto* flag = reduction.flags.const_data_ptr<std::uint8_t>();
  // The ranks settle what they have written only at the end of the pass.
  if (flag[reduction.flags.numel() - 1] != 0) return;
  if (offload_ != nullptr) {
    offload_->finish_downloads();
    offload_->uploads.synchronize();
  }
  std::vector<at::Tensor> shards;
  for (std::size_t i = 0; i < reduction.unit->size(); ++i) {
    FlatParameter& flat_param = (*reduction.unit)[i];
    if (flat_param.gathers() == reduction.gathers[i]) flat_param.note_unread();
    if (flat_param.is_trainable()) flat_param.before_write();
    for (std::size_t index = 0; index < flat_param.members().size(); ++index) {
      Member& member = flat_param.members()[index];
      if (*flag++ != 0) (*reduction.gradients)[i].publish(index);
      if (!member.shard.local.grad().defined()) continue;
      shards.push_back(member.shard.local);
      member.is_stepped_early = true;
      core::mark_changed(member.shard.local);
    }
  }
  reduction.early_step->step(shards);
  std::ranges::for_each(*reduction.gradients, &FlatParameterGradients::spend);
}

void Reductions::finish() {
  wait_until_left(0);
  if (offload_ != nullptr) offload_->finish_downloads();
}

void Reductions::abandon() {
  for (UnitReduction& reduction : under_way_) reduction.early_step = nullptr;
  finish();
}

}  // namespace muster::fsdp

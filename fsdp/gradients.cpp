#include "fsdp/gradients.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "base/fail.h"
#include "core/model/flat_gradients.h"
#include "core/text.h"

namespace muster::fsdp {
namespace {

/// Sums are taken on the device, which costs a copy there and saves the host a wait.
void download(OffloadStreams& offload, const at::Tensor& gradients, const at::Tensor& result,
              const core::Travelling& travelling, bool add) {
  offload.last_download = offload.downloads.run(gradients, {result}, [&] {
    at::Tensor values = result;
    if (add || result.dtype() != gradients.dtype()) {
      values = at::empty_like(result, gradients.scalar_type());
      if (add) values.copy_(gradients, /*non_blocking=*/true);
      travelling.arrive(values, result, add);
    }
    gradients.copy_(values, /*non_blocking=*/true);
  });
}

}  // namespace

FlatParameterGradients::FlatParameterGradients(const core::DataParallelGroups& groups,
                                               const Options& options, OffloadStreams* offload,
                                               const FlatParameter& flat_param)
    : process_group_(*groups.shard),
      replicas_(*groups.replicate),
      options_(options),
      offload_(offload),
      flat_param_(flat_param) {
  for (const Member& member : flat_param.members()) {
    make_stand_in(member, states_.emplace_back());
    core::refuse_outdated_reads(
        member.shard.local, member.source->tensor, member.source->name(),
        [](const at::Tensor& gradient) {
          return std::dynamic_pointer_cast<StandIn>(core::provider_of(gradient)) != nullptr;
        });
  }
}

void FlatParameterGradients::make_stand_in(const Member& member, State& state) {
  state.provider = std::make_shared<StandIn>(member);
  state.stand_in = StandIn::make(member, state.provider);
}

void FlatParameterGradients::leave_kept_stand_in(const Member& member, State& state) {
  if (state.stand_in.use_count() == 1 && state.stand_in.storage().use_count() == 1) return;
  // Clearing the shard's gradient has left its values in the slot.
  state.provider->keep(state.had_shard ? state.slot : at::Tensor());
  make_stand_in(member, state);
}

void FlatParameterGradients::start_pass(bool keeps_collected) {
  settle();
  is_reduced_in_this_pass_ = false;
  is_trainable_ = flat_param_.is_trainable() || (keeps_collected && is_trainable_);
  for (State& state : states_) {
    state.is_used = state.is_collected &= keeps_collected || state.was_assigned;
    is_trainable_ |= state.was_assigned;
    state.provider->set_unreduced({});
  }
  if (!has_unreduced()) unsharded_.reset();
}

bool FlatParameterGradients::has_unreduced() const {
  return std::ranges::any_of(states_, &State::is_collected);
}

void FlatParameterGradients::scale_collected(double factor) {
  if (has_unreduced()) unsharded_.mul_(factor);
}

void FlatParameterGradients::add(std::size_t member, const core::NewGradient& gradient) {
  allocate_unsharded();
  State& state = states_[member];
  core::store_gradient(unsharded_part(member), gradient, state.is_collected);
  state.is_used = state.is_collected = true;
}

core::Work FlatParameterGradients::reduce(const core::Sync& sync) {
  if (!is_trainable_) return {};
  allocate_unsharded();
  for (std::size_t i = 0; i < states_.size(); ++i) {
    if (!std::exchange(states_[i].is_collected, false)) unsharded_part(i).zero_();
  }
  const bool accumulate = std::exchange(is_reduced_in_this_pass_, true) || prepare_slots();
  const std::string tag = "averaging the gradients of " + flat_param_.unit();
  core::Travelling travelling = core::for_travel(process_group_, std::exchange(unsharded_, {}),
                                                 options_.reduce_dtype, sync.loss_scale);
  // The whole gradients must be freed as soon as they have been sent.
  const at::Tensor sent = std::exchange(travelling.sent, {});
  const bool may_round = options_.reduce_dtype.has_value();
  const auto scatter = [&](const at::Tensor& result, bool adds) {
    return process_group_.start(
        core::reduce_scatter(tag, sent, result, Reduction::kMean, adds).rounding(may_round));
  };

  const bool has_second_stage = !sync.replicas_stay_apart && replicas_.size() > 1;
  if (!has_second_stage && !options_.offloads && sent.dtype() == local_.dtype()) {
    return scatter(local_, accumulate);
  }

  const at::Tensor part = process_group_.allocate(local_.numel(), sent.scalar_type());
  core::Work work = scatter(part, /*adds=*/false);
  if (has_second_stage) {
    work = std::move(work).with(replicas_.start(
        core::all_reduce(tag, part, Reduction::kMean).after_previous().rounding(may_round)));
  }
  return std::move(work).then([part, accumulate, travelling, local = local_, offload = offload_] {
    if (offload != nullptr) {
      download(*offload, local, part, travelling, accumulate);
    } else {
      travelling.arrive(local, part, accumulate);
    }
  });
}

bool FlatParameterGradients::prepare_slots() {
  const std::vector<Member>& members = flat_param_.members();
  if (!local_.defined()) {
    const at::Tensor& weights = flat_param_.local();
    local_ = offload_ != nullptr ? core::empty_pinned(process_group_.device(), weights.numel(),
                                                      weights.scalar_type())
                                 : at::empty_like(weights);
    watcher_ = core::ShardGradients::watch(process_group_, local_);
    for (std::size_t i = 0; i < members.size(); ++i) {
      // Not a view in autograd's eyes, because zero_grad(false) detaches gradients in place.
      states_[i].slot =
          local_.narrow(0, members[i].local_offset, members[i].shard.local.numel()).variable_data();
      watcher_->add_slot(states_[i].slot);
    }
  }
  std::vector<at::Tensor> cleared;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (!core::gradient_into_slot(members[i].shard.local, states_[i].slot)) {
      cleared.push_back(states_[i].slot);
    }
  }
  if (cleared.size() == members.size()) return false;
  for (const at::Tensor& slot : cleared) slot.zero_();
  return true;
}

void FlatParameterGradients::publish(std::size_t member) {
  flat_param_.members()[member].shard.local.mutable_grad() = states_[member].slot;
}

void FlatParameterGradients::settle() {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const Member& member = flat_param_.members()[i];
    State& state = states_[i];
    at::Tensor& shown = member.source->tensor.mutable_grad();
    at::Tensor& real = member.shard.local.mutable_grad();
    const bool is_assigned = shown.defined() && !core::is_on(shown, state.stand_in.storage());
    const bool was_removed = state.shows_stand_in && !shown.defined();
    if (state.provider->take_zeroing() || was_removed) state.is_collected = false;
    const bool was_cleared = !real.defined() && !state.is_collected;
    const at::Tensor assigned = is_assigned ? shown : at::Tensor();
    if (was_removed || is_assigned || was_cleared) {
      shown.reset();
      if (state.shows_stand_in) leave_kept_stand_in(member, state);
      real.reset();
    }
    if (is_assigned) collect_assigned(i, assigned);
    state.provider->set_unreduced(state.is_collected ? unsharded_part(i) : at::Tensor());
    state.had_shard = real.defined();
    state.shows_stand_in = real.defined() || state.is_collected;
    shown = state.shows_stand_in ? state.stand_in : at::Tensor();
  }
}

void FlatParameterGradients::collect_assigned(std::size_t member, const at::Tensor& gradient) {
  const core::ModelTensor& source = *flat_param_.members()[member].source;
  if (gradient.sizes() != source.tensor.sizes()) {
    fail("'{}' has the shape {}, but was assigned a gradient of shape {}", source.name(),
         core::shape_text(source.tensor.sizes()), core::shape_text(gradient.sizes()));
  }
  const c10::NoGradGuard no_grad;
  states_[member].is_collected = false;
  add(member, {gradient});
  states_[member].was_assigned = true;
}

void FlatParameterGradients::add_assignment_flags(std::vector<std::uint8_t>& flags) {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const bool keeps_earlier = flat_param_.members()[i].shard.local.grad().defined();
    flags.push_back(states_[i].was_assigned);
    flags.push_back(!states_[i].was_assigned && keeps_earlier);
  }
}

std::span<const std::uint8_t> FlatParameterGradients::agree_on_assignments(
    std::span<const std::uint8_t> flags) {
  for (std::size_t i = 0; i < states_.size(); ++i, flags = flags.subspan(2)) {
    states_[i].was_assigned = flags[0] != 0;
    if (flags[0] == 0 || flags[1] == 0) continue;
    fail(
        "under FSDP the gradient of '{}' was replaced on some ranks only, which have thrown away "
        "their shards of it; assign it on all ranks, or clear it on all first",
        flat_param_.members()[i].source->name());
  }
  return flags;
}

bool FlatParameterGradients::has_assigned() const {
  return std::ranges::any_of(states_, &State::was_assigned);
}

void FlatParameterGradients::end_sharing() {
  for (State& state : states_) state.was_assigned = false;
}

void FlatParameterGradients::allocate_unsharded() {
  if (unsharded_.defined()) return;
  const at::Tensor& local = flat_param_.local();
  unsharded_ = process_group_.allocate(local.numel() * process_group_.size(), local.scalar_type());
}

at::Tensor FlatParameterGradients::unsharded_part(std::size_t member) const {
  const Member& found = flat_param_.members()[member];
  const auto [first, count] = found.place;
  return unsharded_.narrow(0, first, count).view(found.source->tensor.sizes());
}

}  // namespace muster::fsdp

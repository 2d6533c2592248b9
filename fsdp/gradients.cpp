#include "fsdp/gradients.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "core/model/flat_gradients.h"
#include "core/text.h"
#include "settings/fail.h"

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

SlabGradients::SlabGradients(const core::DataParallelGroups& groups, const Options& options,
                             OffloadStreams* offload, const Slab& slab)
    : process_group_(*groups.shard),
      replicas_(*groups.replicate),
      options_(options),
      offload_(offload),
      slab_(slab) {
  for (const Member& member : slab.members()) {
    make_stand_in(member, states_.emplace_back());
    refuse_outdated_reads(member);
  }
}

void SlabGradients::make_stand_in(const Member& member, State& state) {
  state.provider = std::make_shared<StandIn>(member);
  state.stand_in = StandIn::make(member, state.provider);
}

void SlabGradients::leave_kept_stand_in(const Member& member, State& state) {
  if (state.stand_in.use_count() == 1 && state.stand_in.storage().use_count() == 1) return;
  // Clearing the shard's gradient has left its values in the slot.
  state.provider->keep(state.had_shard ? state.slot : at::Tensor());
  make_stand_in(member, state);
}

void SlabGradients::start_pass(bool keeps_collected) {
  settle();
  is_reduced_in_this_pass_ = false;
  is_trainable_ = slab_.is_trainable() || (keeps_collected && is_trainable_);
  for (State& state : states_) {
    state.is_used = state.is_collected &= keeps_collected || state.was_assigned;
    is_trainable_ |= state.was_assigned;
    state.provider->set_unreduced({});
  }
  if (!has_unreduced()) whole_.reset();
}

bool SlabGradients::has_unreduced() const {
  return std::ranges::any_of(states_, &State::is_collected);
}

void SlabGradients::scale_collected(double factor) {
  if (has_unreduced()) whole_.mul_(factor);
}

void SlabGradients::add(std::size_t member, const core::NewGradient& gradient) {
  allocate_whole();
  State& state = states_[member];
  core::store_gradient(whole_part(member), gradient, state.is_collected);
  state.is_used = state.is_collected = true;
}

core::Work SlabGradients::reduce(const core::Sync& sync) {
  if (!is_trainable_) return {};
  allocate_whole();
  for (std::size_t i = 0; i < states_.size(); ++i) {
    if (!std::exchange(states_[i].is_collected, false)) whole_part(i).zero_();
  }
  const bool accumulate = std::exchange(is_reduced_in_this_pass_, true) || prepare_slots();
  const std::string purpose = "averaging the gradients of " + slab_.unit();
  core::Travelling travelling = core::for_travel(process_group_, std::exchange(whole_, {}),
                                                 options_.reduce_dtype, sync.loss_scale);
  // The whole gradients must be freed as soon as they have been sent.
  const at::Tensor sent = std::exchange(travelling.sent, {});
  const bool may_round = options_.reduce_dtype.has_value();
  const auto scatter = [&](const at::Tensor& result, bool adds) {
    return process_group_.start(core::reduce_scatter(purpose, sent, result, Reduction::kMean, adds)

                                    .rounding(may_round));
  };

  const bool has_second_stage = !sync.replicas_stay_apart && replicas_.size() > 1;
  if (!has_second_stage && !options_.offloads && sent.dtype() == local_.dtype()) {
    return scatter(local_, accumulate);
  }

  const at::Tensor part = process_group_.allocate(local_.numel(), sent.scalar_type());
  core::Work work = scatter(part, /*adds=*/false);
  if (has_second_stage) {
    work = std::move(work).with(replicas_.start(
        core::all_reduce(purpose, part, Reduction::kMean).after_previous().rounding(may_round)));
  }
  return std::move(work).then([part, accumulate, travelling, local = local_, offload = offload_] {
    if (offload != nullptr) {
      download(*offload, local, part, travelling, accumulate);
    } else {
      travelling.arrive(local, part, accumulate);
    }
  });
}

bool SlabGradients::prepare_slots() {
  const std::vector<Member>& members = slab_.members();
  if (!local_.defined()) {
    const at::Tensor& weights = slab_.local();
    local_ = offload_ != nullptr ? core::empty_pinned(process_group_.device(), weights.numel(),
                                                      weights.scalar_type())
                                 : at::empty_like(weights);
    watcher_ = ShardGradients::watch(process_group_, local_);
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

void SlabGradients::publish(std::size_t member) {
  slab_.members()[member].shard.local.mutable_grad() = states_[member].slot;
}

void SlabGradients::settle() {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const Member& member = slab_.members()[i];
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
    state.provider->set_unreduced(state.is_collected ? whole_part(i) : at::Tensor());
    state.had_shard = real.defined();
    state.shows_stand_in = real.defined() || state.is_collected;
    shown = state.shows_stand_in ? state.stand_in : at::Tensor();
  }
}

void SlabGradients::collect_assigned(std::size_t member, const at::Tensor& gradient) {
  const core::ModelTensor& source = *slab_.members()[member].source;
  if (gradient.sizes() != source.tensor.sizes()) {
    fail("'{}' has the shape {}, but was assigned a gradient of shape {}", source.name(),
         core::shape_text(source.tensor.sizes()), core::shape_text(gradient.sizes()));
  }
  const c10::NoGradGuard no_grad;
  states_[member].is_collected = false;
  add(member, {gradient});
  states_[member].was_assigned = true;
}

void SlabGradients::add_assignment_flags(std::vector<std::uint8_t>& flags) {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const bool keeps_earlier = slab_.members()[i].shard.local.grad().defined();
    flags.push_back(states_[i].was_assigned);
    flags.push_back(!states_[i].was_assigned && keeps_earlier);
  }
}

std::span<const std::uint8_t> SlabGradients::agree_on_assignments(
    std::span<const std::uint8_t> flags) {
  for (std::size_t i = 0; i < states_.size(); ++i, flags = flags.subspan(2)) {
    states_[i].was_assigned = flags[0] != 0;
    if (flags[0] == 0 || flags[1] == 0) continue;
    fail(
        "under FSDP the gradient of '{}' was replaced on some ranks only, which have thrown away "
        "their shards of it; assign it on all ranks, or clear it on all first",
        slab_.members()[i].source->name());
  }
  return flags;
}

bool SlabGradients::has_assigned() const {
  return std::ranges::any_of(states_, &State::was_assigned);
}

void SlabGradients::end_sharing() {
  for (State& state : states_) state.was_assigned = false;
}

void SlabGradients::allocate_whole() {
  if (whole_.defined()) return;
  const at::Tensor& local = slab_.local();
  whole_ = process_group_.allocate(local.numel() * process_group_.size(), local.scalar_type());
}

at::Tensor SlabGradients::whole_part(std::size_t member) const {
  const Member& found = slab_.members()[member];
  const auto [first, count] = found.place;
  return whole_.narrow(0, first, count).view(found.source->tensor.sizes());
}

}  // namespace muster::fsdp

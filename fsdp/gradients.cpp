#include "fsdp/gradients.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "base/fail.h"
#include "core/layout/sliced_storage.h"
#include "core/model/flat_gradients.h"
#include "core/text.h"
#include "core/torch/cpu_allocator.h"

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
  const at::Tensor& weights = flat_param.local();
  // Another shard group may have found no common memory. See Note [Units on request].
  const std::shared_ptr<void> series = process_group_.announce_series();
  if (flat_param.is_in_common_memory() && flat_param.is_trainable() && replicas_.size() == 1 &&
      weights.scalar_type() == at::kFloat &&
      options.reduce_dtype.value_or(at::kFloat) == at::kFloat) {
    common_ = CommonMemory::create(process_group_, "the gradients of " + flat_param.unit(),
                                   weights.numel() * process_group_.size(), at::kFloat);
  }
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
  state.provider->keep(state.last_shard);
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
  for (std::size_t i = 0; i < states_.size(); ++i) store_kept(i);
  if (has_unreduced()) unsharded_.mul_(factor);
}

void FlatParameterGradients::add(std::size_t member, const core::NewGradient& gradient,
                                 bool is_reduced_soon) {
  State& state = states_[member];
  const at::Tensor& values = gradient.values;
  store_kept(member);
  if (common_ && is_reduced_soon && !state.is_collected && gradient.is_unshared &&
      values.is_contiguous() && values.scalar_type() == at::kFloat && !values.is_neg() &&
      !values._is_zerotensor() && !core::provider_of(values) && !core::SlicedStorage::of(values)) {
    state.kept = gradient;
  } else {
    allocate_unsharded();
    core::store_gradient(unsharded_part(member), gradient, state.is_collected);
  }
  state.is_used = state.is_collected = true;
}

void FlatParameterGradients::store_kept(std::size_t member) {
  const core::NewGradient kept = std::exchange(states_[member].kept, {});
  if (!kept.values.defined() || !states_[member].is_collected) return;
  const c10::NoGradGuard no_grad;
  allocate_unsharded();
  core::store_gradient(unsharded_part(member), kept, /*add=*/false);
}

core::Work FlatParameterGradients::reduce_in_place(const std::string& tag, bool accumulate) {
  std::vector<Contribution> contributions;
  for (std::size_t i = 0; i < states_.size(); ++i) {
    core::NewGradient gradient = std::exchange(states_[i].kept, {});
    if (!std::exchange(states_[i].is_collected, false)) {
      gradient = {};
    } else if (!gradient.values.defined()) {
      gradient = {unsharded_part(i)};
    }
    contributions.push_back({flat_param_.members()[i].place, std::move(gradient)});
  }
  unsharded_.reset();
  return reduce_into_shards(process_group_, tag, common_, local_.numel(), std::move(contributions),
                            accumulate);
}

core::Work FlatParameterGradients::reduce(const core::Sync& sync) {
  if (!is_trainable_) return {};
  const bool accumulate = std::exchange(is_reduced_in_this_pass_, true) || prepare_slots();
  const std::string tag = "averaging the gradients of " + flat_param_.unit();
  if (common_) {
    if (sync.early_step != nullptr) counted_ = core::count_as_allocated(local_.nbytes());
    return reduce_in_place(tag, accumulate);
  }
  allocate_unsharded();
  for (std::size_t i = 0; i < states_.size(); ++i) {
    if (!std::exchange(states_[i].is_collected, false)) unsharded_part(i).zero_();
  }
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
  for (std::size_t i = 0; i < members.size(); ++i) {
    at::Tensor& gradient = members[i].shard.local.mutable_grad();
    const auto spent = core::SpentGradient::of(gradient);
    if (!spent) continue;
    if (!spent->is_zeroed()) spent->refuse_use();
    // A gradient of zeros counts in a step, even if the pass adds nothing to it.
    gradient.reset();
    states_[i].is_used = true;
  }
  if (!local_.defined()) {
    const at::Tensor& weights = flat_param_.local();
    if (common_) {
      local_ = common_->part(process_group_.rank() * weights.numel(), weights.numel());
    } else if (offload_ != nullptr) {
      local_ = core::empty_pinned(process_group_.device(), weights.numel(), weights.scalar_type());
    } else {
      local_ = at::empty_like(weights);
    }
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
  at::Tensor& gradient = flat_param_.members()[member].shard.local.mutable_grad();
  if (!core::SpentGradient::of(gradient)) gradient = states_[member].slot;
}

void FlatParameterGradients::spend() {
  if (!local_.defined()) return;
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const Member& member = flat_param_.members()[i];
    at::Tensor& gradient = member.shard.local.mutable_grad();
    if (gradient.defined()) {
      gradient = core::SpentGradient::make(member.shard.local, member.source->name());
    }
    states_[i].slot.reset();
    states_[i].last_shard = gradient;
  }
  if (common_) common_->discard(process_group_.rank() * local_.nbytes(), local_.nbytes());
  counted_.reset();
  watcher_.reset();
  local_.reset();
  is_reduced_in_this_pass_ = false;
}

void FlatParameterGradients::settle() {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const Member& member = flat_param_.members()[i];
    State& state = states_[i];
    store_kept(i);  // A pass has thrown.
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
    state.last_shard = !real.defined() || core::SpentGradient::of(real) ? real : state.slot;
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
  add(member, {gradient}, /*is_reduced_soon=*/false);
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

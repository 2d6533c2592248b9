#include "fsdp/gradients.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "core/model/flat_gradients.h"
#include "core/torch/operator_call.h"
#include "core/torch/storage.h"
#include "settings/fail.h"

// Note [Stand-in gradients]
// The real gradient of a parameter belongs to its shard. If the parameter itself showed none, then
// `model->zero_grad()` would clear nothing, LibTorch's `clip_grad_norm_` would clip nothing and an
// unprepared optimizer would train nothing, all in silence. So it shows a hollow stand-in: clearing
// that clears the shard's gradient, and any other use is an error.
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

class SlabGradients::StandIn final : public core::Provider {
 public:
  explicit StandIn(const Member& member)
      : shard_(member.shard.local),
        explanation_(fmt::format(
            "under FSDP the gradient of '{}' is sharded and cannot be used directly. Pass the "
            "optimizer to Accelerator::prepare, and clip with Accelerator::clip_grad_norm_",
            member.source->name())) {}

  static at::Tensor make(const Member& member, const std::shared_ptr<StandIn>& provider) {
    const at::Tensor& parameter = member.source->tensor;
    at::Tensor tensor = core::make_hollow(parameter.sizes(), parameter.strides(),
                                          parameter.scalar_type(), parameter.device());
    core::bind_provider(tensor.storage(), provider);
    core::hollow_out(tensor.storage(), provider->explanation_);
    return tensor;
  }

  bool take_over(core::OperatorCall& call) override {
    if (call.name() != "aten::zero_") return false;
    const c10::IValue self = call.arguments().front();
    if (!core::fills_its_storage(self.toTensor())) return false;
    if (shard_.grad().defined()) shard_.grad().zero_();
    was_zeroed_ = true;
    call.answer({self});
    return true;
  }

  /// Whether it has been zeroed since the last call.
  bool take_zeroing() { return std::exchange(was_zeroed_, false); }

  void acquire(const at::Tensor& /*tensor*/) override { throw Error(explanation_); }

 private:
  at::Tensor shard_;
  std::string explanation_;
  bool was_zeroed_ = false;
};

SlabGradients::SlabGradients(core::Communicator& communicator, const Options& options,
                             OffloadStreams* offload, const Slab& slab)
    : communicator_(communicator), options_(options), offload_(offload), slab_(slab) {
  for (const Member& member : slab.members()) {
    const auto provider = std::make_shared<StandIn>(member);
    states_.push_back({.stand_in = StandIn::make(member, provider), .provider = provider});
  }
}

void SlabGradients::start_pass(bool keeps_collected) {
  settle();
  is_reduced_in_this_pass_ = false;
  is_trainable_ = slab_.is_trainable() || (keeps_collected && is_trainable_);
  for (State& state : states_) state.is_used = state.is_collected &= keeps_collected;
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
  core::Travelling travelling = core::for_travel(communicator_, std::exchange(whole_, {}),
                                                 options_.reduce_dtype, sync.loss_scale);
  // The whole gradients must be freed as soon as they have been sent.
  const at::Tensor sent = std::exchange(travelling.sent, {});
  const bool may_round = options_.reduce_dtype.has_value();
  const auto scatter = [&](const at::Tensor& result, bool adds) {
    return communicator_.start(core::reduce_scatter(purpose, sent, result, Reduction::kMean, adds)
                                   .within(options_.shard_groups)
                                   .rounding(may_round));
  };
  const core::Groups replicas = options_.shard_groups.across(communicator_.size());
  const bool has_second_stage = !sync.replicas_stay_apart && replicas.size > 1;
  if (!has_second_stage && !options_.offloads && sent.dtype() == local_.dtype()) {
    return scatter(local_, accumulate);
  }

  const at::Tensor part = communicator_.allocate(local_.numel(), sent.scalar_type());
  core::Work work = scatter(part, /*adds=*/false);
  if (has_second_stage) {
    // Collectives run in order, so this one finds the result of the first.
    work = std::move(work).with(communicator_.start(
        core::all_reduce(purpose, part, Reduction::kMean).within(replicas).rounding(may_round)));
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
    local_ = offload_ != nullptr ? core::empty_pinned(communicator_.device(), weights.numel(),
                                                      weights.scalar_type())
                                 : at::empty_like(weights);
    for (std::size_t i = 0; i < members.size(); ++i) {
      // Not a view in autograd's eyes, because zero_grad(false) detaches gradients in place.
      states_[i].slot =
          local_.narrow(0, members[i].local_offset, members[i].shard.local.numel()).variable_data();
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
    if (shown.defined() && !core::is_on(shown, state.stand_in.storage())) {
      fail("under FSDP the gradient of '{}' is sharded, and cannot be assigned; it can be cleared",
           member.source->name());
    }
    const bool was_removed = state.shows_stand_in && !shown.defined();
    if (was_removed) real.reset();
    if (state.provider->take_zeroing() || was_removed) state.is_collected = false;
    state.shows_stand_in = real.defined() || state.is_collected;
    shown = state.shows_stand_in ? state.stand_in : at::Tensor();
  }
}

void SlabGradients::allocate_whole() {
  if (whole_.defined()) return;
  const at::Tensor& local = slab_.local();
  whole_ = communicator_.allocate(local.numel() * options_.shard_groups.size, local.scalar_type());
}

at::Tensor SlabGradients::whole_part(std::size_t member) const {
  const Member& found = slab_.members()[member];
  const auto [first, count] = found.shard.place;
  return whole_.narrow(0, first, count).view(found.source->tensor.sizes());
}

}  // namespace muster::fsdp

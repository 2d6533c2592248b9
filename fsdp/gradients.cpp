#include "fsdp/gradients.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "core/model/strategy.h"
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

class StandIn final : public core::Provider {
 public:
  explicit StandIn(const Member& member)
      : shard_(member.shard.local),
        explanation_(fmt::format(
            "under FSDP the gradient of '{}' is sharded and cannot be used directly. Pass the "
            "optimizer to Accelerator::prepare, and clip with Accelerator::clip_grad_norm_",
            member.source->name())) {}

  static at::Tensor make(const Member& member) {
    const at::Tensor& parameter = member.source->tensor;
    at::Tensor tensor = core::make_hollow(parameter.sizes(), parameter.strides(),
                                          parameter.scalar_type(), parameter.device());
    const auto provider = std::make_shared<StandIn>(member);
    core::bind_provider(tensor.storage(), provider);
    core::hollow_out(tensor.storage(), provider->explanation_);
    return tensor;
  }

  bool take_over(core::OperatorCall& call) override {
    if (call.name() != "aten::zero_") return false;
    const c10::IValue self = call.arguments().front();
    if (!core::fills_its_storage(self.toTensor())) return false;
    if (shard_.grad().defined()) shard_.grad().zero_();
    call.answer({self});
    return true;
  }

  void acquire(const at::Tensor& /*tensor*/) override { throw Error(explanation_); }

 private:
  at::Tensor shard_;
  std::string explanation_;
};

}  // namespace

SlabGradients::SlabGradients(core::Communicator& communicator, const Slab& slab)
    : communicator_(communicator), slab_(slab) {
  for (const Member& member : slab.members()) {
    states_.push_back({.stand_in = StandIn::make(member)});
  }
}

void SlabGradients::start_pass() {
  settle();
  whole_.reset();
  is_reduced_in_this_pass_ = false;
  for (State& state : states_) state.is_used = state.is_collected = false;
}

void SlabGradients::add(std::size_t member, const at::Tensor& gradient) {
  allocate_whole();
  State& state = states_[member];
  core::store_gradient(whole_part(member), gradient, state.is_collected);
  state.is_used = state.is_collected = true;
}

core::Work SlabGradients::reduce() {
  const auto is_trainable = [](const Member& member) {
    return member.source->tensor.requires_grad();
  };
  if (std::ranges::none_of(slab_.members(), is_trainable)) return {};
  allocate_whole();
  for (std::size_t i = 0; i < states_.size(); ++i) {
    if (!std::exchange(states_[i].is_collected, false)) whole_part(i).zero_();
  }
  const bool accumulate = std::exchange(is_reduced_in_this_pass_, true) || prepare_slots();
  return communicator_.start(core::reduce_scatter("averaging the gradients of " + slab_.unit(),
                                                  std::move(whole_), local_, Reduction::kMean,
                                                  accumulate));
}

bool SlabGradients::prepare_slots() {
  const std::vector<Member>& members = slab_.members();
  if (!local_.defined()) {
    local_ = at::empty_like(slab_.local());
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
    if (state.shows_stand_in && !shown.defined()) real.reset();
    state.shows_stand_in = real.defined();
    shown = state.shows_stand_in ? state.stand_in : at::Tensor();
  }
}

void SlabGradients::allocate_whole() {
  if (whole_.defined()) return;
  const at::Tensor& local = slab_.local();
  whole_ = communicator_.allocate(local.numel() * communicator_.size(), local.scalar_type());
}

at::Tensor SlabGradients::whole_part(std::size_t member) const {
  const Member& found = slab_.members()[member];
  const auto [first, count] = found.shard.place;
  return whole_.narrow(0, first, count).view(found.source->tensor.sizes());
}

}  // namespace muster::fsdp

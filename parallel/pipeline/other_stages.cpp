#include "parallel/pipeline/other_stages.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include "base/fail.h"
#include "core/tensor/interceptor.h"
#include "core/tensor/storage.h"

namespace muster::pp {
namespace {

std::string absence_of(const std::string& name, const core::Layout& layout) {
  return fmt::format(
      "{} is on rank {} of the pipeline, and not on this one. List it in the tensors of each layer "
      "that uses it; outside the layers, hold Accelerator::full_weights on its module.",
      name, layout.stages.front());
}

/// For the gradient of another stage's parameter, and for that of its empty shard.
class ForeignGradient final : public core::Provider {
 public:
  ForeignGradient(std::string name, bool is_of_shard)
      : name_(std::move(name)), is_of_shard_(is_of_shard) {}

  bool take_over(core::OperatorCall& call) override {
    // LibTorch's own clipping would go by the norm of one stage.
    if (call.name() == "aten::norm") refuse();
    // The stage that has it makes the same change.
    const bool is_in_place =
        call.writes_to(0) && (call.name() == "aten::zero_" || call.op().hasTag(at::Tag::pointwise));
    if (is_of_shard_ || !is_in_place ||
        core::provider_of(call.arguments()[0].toTensor()).get() != this) {
      return false;
    }
    call.answer({call.arguments()[0]});
    return true;
  }

  void acquire(const at::Tensor& /*tensor*/) override {
    if (!is_of_shard_) refuse();
  }

 private:
  [[noreturn]] void refuse() const {
    fail(
        "the gradient of '{}' is on another stage of the pipeline; to clip gradients or take their "
        "norm, call Accelerator::clip_grad_norm_",
        name_);
  }

  std::string name_;
  bool is_of_shard_;
};

at::Tensor foreign_gradient(const at::Tensor& like, const std::string& name, bool is_of_shard) {
  at::Tensor gradient =
      core::make_hollow(like.sizes(), like.strides(), like.scalar_type(), like.device());
  core::bind_provider(gradient.storage(), std::make_shared<ForeignGradient>(name, is_of_shard));
  if (!is_of_shard) {
    core::hollow_out(gradient.storage(),
                     fmt::format("The gradient of '{}' is on another stage.", name));
  }
  core::intercept_wherever_used(gradient);
  return gradient;
}

class OtherStages final : public core::Strategy {
 public:
  OtherStages(core::ProcessGroup& world, const std::vector<StagedParameter>& parameters)
      : world_(world), all_(parameters) {
    for (std::size_t place = 0; place < parameters.size(); ++place) {
      const auto& [source, layout] = parameters[place];
      if (layout.replica_of(world.rank()) >= 0) continue;
      const at::Tensor local = at::empty({0}, source.tensor.options());
      members_.push_back({.place = place,
                          .shard = {layout, local, &world.subgroup({world.rank()})},
                          .stand_in = foreign_gradient(source.tensor, source.name(), false),
                          .gradient = foreign_gradient(local, source.name(), true)});
    }
  }

  const core::Shard* shard_of(std::size_t parameter) const override {
    return &members_[parameter].shard;
  }

  void settle_gradients() override {
    for (Member& member : members_) {
      const bool is_there =
          parameter_of(member).grad().defined() && member.shard.local.grad().defined();
      show(member, is_there);
    }
  }

  void set_sync(core::Sync sync) override { sync_ = sync; }
  bool shares() const override { return true; }
  bool is_unsynced() const override { return false; }
  void average_replicas() override {}
  void share_assigned() override { follow_holders("looking for changed gradients"); }

  void backward_started() override {}
  void gradients_expected(const std::vector<std::size_t>& /*parameters*/) override {}
  void gradient_arrived(std::size_t parameter, const core::NewGradient& /*gradient*/) override {
    const auto& [source, layout] = all_[members_[parameter].place];
    throw Error(absence_of(fmt::format("'{}'", source.name()), layout));
  }
  void backward_finished() override { follow_holders(sync_.tag_of_ending()); }

 private:
  struct Member {
    /// Among all parameters.
    std::size_t place;
    core::Shard shard;
    at::Tensor stand_in;
    at::Tensor gradient;
  };

  const at::Tensor& parameter_of(const Member& member) const {
    return all_[member.place].source.tensor;
  }

  void show(const Member& member, bool has_gradient) const {
    parameter_of(member).mutable_grad() = has_gradient ? member.stand_in : at::Tensor();
    member.shard.local.mutable_grad() = has_gradient ? member.gradient : at::Tensor();
  }

  /// Collective.
  void follow_holders(const std::string& tag) {
    std::vector<std::uint8_t> flags;
    flags.reserve(all_.size());
    for (const auto& [source, layout] : all_) {
      flags.push_back(layout.replica_of(world_.rank()) >= 0 && source.tensor.grad().defined());
    }
    rider().carry(world_, tag, flags);
    for (const Member& member : members_) show(member, flags[member.place] != 0);
  }

  core::ProcessGroup& world_;
  std::vector<StagedParameter> all_;
  std::vector<Member> members_;
  core::Sync sync_;
};

}  // namespace

void leave_to_other_stage(const StagedParameter& parameter, c10::Device device) {
  const auto& [source, layout] = parameter;
  const at::Tensor& tensor = source.tensor;
  const at::Tensor hollow = core::make_hollow(
      tensor.sizes(), c10::contiguous_strides(tensor.sizes()), tensor.scalar_type(), device);
  core::hollow_out(hollow.storage(), absence_of(fmt::format("'{}'", source.name()), layout));
  tensor.mutable_grad().reset();
  tensor.set_data(hollow);
}

std::shared_ptr<core::Strategy> make_strategy(core::ProcessGroup& world,
                                              const std::vector<StagedParameter>& parameters) {
  return std::make_shared<OtherStages>(world, parameters);
}

std::shared_ptr<void> hold_on_all_stages(core::ProcessGroup& ranks, const at::Tensor& parameter,
                                         const core::Layout& layout) {
  const c10::NoGradGuard no_grad;
  const at::Tensor values = at::empty(parameter.sizes(), parameter.options());
  if (ranks.rank() == layout.stages.front()) values.copy_(parameter);
  ranks.run_in_stream(core::broadcast("sending a stage's weights for full_weights()", values,
                                      layout.stages.front()));
  const c10::Storage& storage = parameter.storage();
  // In an outer scope it has them already.
  const bool has_memory =
      storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() != nullptr;
  if (std::ranges::count(layout.stages, ranks.rank()) > 0 || has_memory) return nullptr;
  core::lend(storage, values.mutable_data_ptr());
  return {nullptr, [storage, values, layout](void* /*unused*/) {
            core::hollow_out(storage, absence_of("The parameter", layout));
          }};
}

}  // namespace muster::pp

#include "fsdp/fsdp.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "core/tensor/storage.h"
#include "core/tensor/views.h"
#include "fsdp/reductions.h"

namespace muster::fsdp {
namespace {

struct Address {
  std::size_t unit = 0;
  std::size_t flat_param = 0;
  std::size_t member = 0;
};

/// Sharding gives each parameter memory of its own, which would silently part overlapping ones.
void refuse_overlaps(const core::NamedTensors& model) {
  std::unordered_map<const void*, std::vector<const core::ModelTensor*>> by_storage;
  const auto refuse = [](const std::string& first, const std::string& second) {
    fail(
        "'{}' and '{}' are different tensors on the same memory, which FSDP cannot shard; make "
        "them one with muster::tie_weights, or clone one",
        first, second);
  };
  for (const core::ModelTensor& entry : model.tensors) {
    if (!entry.twins.empty() && entry.is_parameter) refuse(entry.name(), entry.names.back());
    if (entry.tensor.numel() == 0) continue;
    auto& neighbours = by_storage[entry.tensor.storage().unsafeGetStorageImpl()];
    const auto [begin, end] = core::byte_span(entry.tensor);
    for (const core::ModelTensor* other : neighbours) {
      const auto [other_begin, other_end] = core::byte_span(other->tensor);
      if (other->is_parameter && begin < other_end && other_begin < end) {
        refuse(other->name(), entry.name());
      }
    }
    neighbours.push_back(&entry);
  }
}

/// See Note [Stepping in the backward pass].
void refuse_early_use(const Member& member) {
  if (!member.is_stepped_early) return;
  fail(
      "'{}' is used after the backward pass has stepped it, and before the optimizer's step(); "
      "call that first, or leave out --fsdp-step-in-backward",
      member.source->name());
}

class Fsdp final : public core::Strategy,
                   private Requests::Server,
                   public std::enable_shared_from_this<Fsdp> {
 public:
  Fsdp(const core::DataParallelGroups& groups, const core::NamedTensors& model,
       const std::vector<FsdpUnit>& plan, const Options& options, Requests& requests)
      : groups_(groups),
        process_group_(*groups.all),
        options_(options),
        offload_(options.offloads ? std::make_shared<OffloadStreams>(process_group_.device())
                                  : nullptr),
        units_(plan.size()),
        gradients_(plan.size()),
        awaited_(plan.size()),
        requests_(requests),
        server_(requests.add(*this)),
        residency_(units_, options, requests, server_),
        rewrites_(groups),
        reductions_(process_group_, offload_.get(), residency_, rewrites_) {
    // With no overlaps, `NamedTensors` has its parameters in the same order.
    const std::vector<at::Tensor> planned = planned_parameters(model, plan);
    for (const core::ModelTensor& entry : model.tensors) {
      if (tensors_.size() < planned.size() && entry.tensor.is_same(planned[tensors_.size()])) {
        tensors_.push_back(entry);
      }
    }
    addresses_.resize(tensors_.size());
  }

  ~Fsdp() override { requests_.remove(server_); }

  void shard(const std::vector<FsdpUnit>& plan, const core::LoadShard& load) {
    std::unordered_map<const void*, const core::ModelTensor*> entries;
    for (const core::ModelTensor& entry : tensors_) {
      entries.emplace(entry.tensor.unsafeGetTensorImpl(), &entry);
    }
    for (std::size_t unit = 0; unit < plan.size(); ++unit) {
      Kinds kinds;
      for (const at::Tensor& parameter : plan[unit].parameters) {
        kinds[{parameter.scalar_type(), parameter.requires_grad()}].push_back(
            entries.at(parameter.unsafeGetTensorImpl()));
      }
      shard_unit(unit, plan[unit].name, kinds, load);
    }
  }

  const core::Shard* shard_of(std::size_t parameter) const override {
    const Member& member = member_at(addresses_[parameter]);
    require_shardable(member);
    finish_uploads();
    return &member.shard;
  }

  void settle_gradients() override {
    for (auto& unit : gradients_) std::ranges::for_each(unit, &FlatParameterGradients::settle);
  }

  void share_assigned() override {
    settle_gradients();
    std::vector<std::uint8_t> flags;
    double factors = 0;
    for (auto& unit : gradients_) {
      for (FlatParameterGradients& flat_param : unit) {
        flat_param.add_assignment_flags(flags);
        factors += flat_param.take_factors();
      }
    }
    flags.push_back(factors != 0);
    rider().carry(process_group_, "looking for gradients that the program has changed", flags);
    std::span<const std::uint8_t> rest = flags;
    for (auto& unit : gradients_) {
      for (FlatParameterGradients& flat_param : unit) {
        rest = flat_param.agree_on_assignments(rest);
        is_unsynced_ |= flat_param.has_assigned();
      }
    }
    if (flags.back() != 0 && !sync_.replicas_stay_apart) {
      require_same_factors(process_group_, factors);
    }
  }

  void settle_held() override {
    finish_uploads();
    rewrites_.look_at_held();
    residency_.write_back_held();
  }
  void settle_weights() override { residency_.replace_stale(); }

  void report_writes() override {
    if (rewrites_.any_has_other_memory()) {
      settle_held();
      rewrites_.take_other_memory();
    }
    rewrites_.report(rider());
  }

  void settle_writes(bool replicas_stay_apart) override {
    if (!rewrites_.read_report(rider())) return;
    settle_held();
    rewrites_.settle(replicas_stay_apart);
    settle_weights();
  }

  void refuse_early_values() const override {
    for (const Address& address : addresses_) refuse_early_use(member_at(address));
  }

  void note_new_values(std::size_t parameter) override {
    const Address& address = addresses_[parameter];
    FlatParameter& flat_param = units_[address.unit][address.flat_param];
    flat_param.members()[address.member].is_stepped_early = false;
    rewrites_.forget(flat_param, address.member);
  }

  std::shared_ptr<void> hold(std::size_t parameter) override {
    const std::size_t unit = addresses_[parameter].unit;
    refuse_early_use(member_at(addresses_[parameter]));
    residency_.hold(unit);
    for (const FlatParameter& flat_param : units_[unit]) rewrites_.hold(flat_param);
    return {this, [self = shared_from_this(), unit](void* /*unused*/) {
              for (const FlatParameter& flat_param : self->units_[unit]) {
                self->rewrites_.unhold(flat_param);
              }
              self->residency_.unhold(unit);
            }};
  }

  void set_sync(core::Sync sync) override { sync_ = sync; }
  bool shares() const override { return sync_.when != core::Sync::When::kLater; }
  bool is_unsynced() const override { return is_unsynced_; }

  void average_replicas() override {
    core::ProcessGroup& replicas = *groups_.replicate;
    if (replicas.size() == 1) return;
    finish_uploads();
    for (const Unit& unit : units_) {
      for (const FlatParameter& flat_param : unit) {
        if (!flat_param.is_trainable()) continue;
        replicas.run_in_stream(core::all_reduce("averaging the replicas of " + flat_param.unit(),
                                                flat_param.local(), Reduction::kMean));
      }
    }
  }

  void scale_unsynced(double factor) override {
    for (auto& unit : gradients_) {
      for (FlatParameterGradients& flat_param : unit) flat_param.scale_collected(factor);
    }
  }

  void clear_unsynced(std::size_t parameter) override {
    const Address& address = addresses_[parameter];
    gradients_at(address).clear_collected(address.member);
  }

  void backward_started() override {
    reductions_.abandon();
    for (const Address& address : addresses_) require_shardable(member_at(address));
    std::ranges::fill(awaited_, 0);
    for (auto& unit : gradients_) {
      for (FlatParameterGradients& flat_param : unit) flat_param.start_pass(is_unsynced_);
    }
    // No rank is asked for its gradients before its pass has begun.
    if (may_skip_units()) requests_.let_others_catch_up();
  }

  void gradients_expected(const std::vector<std::size_t>& parameters) override {
    for (const std::size_t index : parameters) ++awaited_[addresses_[index].unit];
  }

  void gradient_arrived(std::size_t parameter, const core::NewGradient& gradient) override {
    const Address& address = addresses_[parameter];
    if (gradient.values.defined()) {
      gradients_at(address).add(address.member, gradient, /*is_reduced_soon=*/shares());
    }
    // The root waits for the end, so that ranks may use different parts of it at different times.
    if (--awaited_[address.unit] > 0 || address.unit + 1 == units_.size()) return;
    if (!may_skip_units()) requests_.let_others_catch_up();
    residency_.note_gradients_done(address.unit);
    if (!shares()) return;
    if (may_skip_units()) {
      requests_.ask(server_, Requests::Kind::kReduceScatter, address.unit);
    } else {
      reductions_.start(address.unit, units_[address.unit], gradients_[address.unit], sync_);
    }
  }

  void backward_finished() override {
    if (may_skip_units()) requests_.let_others_catch_up();
    residency_.end_step();
    is_unsynced_ = !shares();
    if (is_unsynced_) {
      settle_gradients();
      return;
    }
    std::vector<std::uint8_t> flags;
    flags.reserve(addresses_.size() + units_.size());
    for (const Address& address : addresses_) {
      flags.push_back(gradients_at(address).is_used(address.member));
    }
    for (const auto& unit : gradients_) {
      flags.push_back(std::ranges::any_of(unit, &FlatParameterGradients::has_unreduced));
    }
    const std::size_t gradient_flags = flags.size();
    for (Unit& unit : units_) {
      for (FlatParameter& flat_param : unit) flat_param.plan().add_flags(flags);
    }
    rider().carry(process_group_, sync_.tag_of_ending(), flags);
    residency_.note_meeting();
    auto reads = std::span<const std::uint8_t>(flags).subspan(gradient_flags);
    for (Unit& unit : units_) {
      for (FlatParameter& flat_param : unit) reads = flat_param.agree_on_plan(reads);
    }

    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      if (flags[addresses_.size() + unit] == 0) continue;
      reductions_.start(unit, units_[unit], gradients_[unit], sync_);
    }
    reductions_.finish();
    // One that no rank used gets no gradient, so that weight decay leaves it alone.
    for (std::size_t i = 0; i < addresses_.size(); ++i) {
      if (flags[i] != 0) gradients_at(addresses_[i]).publish(addresses_[i].member);
    }
    for (auto& unit : gradients_) std::ranges::for_each(unit, &FlatParameterGradients::end_sharing);
    settle_gradients();
  }

 private:
  class Parameter;
  /// The parameters of a unit, by their type and by whether they are trained.
  using Kinds = std::map<std::pair<at::ScalarType, bool>, std::vector<const core::ModelTensor*>>;

  void shard_unit(std::size_t unit, const std::string& path, const Kinds& kinds,
                  const core::LoadShard& load);

  bool may_skip_units() const override { return options_.may_skip_units; }
  void start_afresh() override { residency_.start_afresh(); }
  void serve(Requests::Kind kind, std::size_t unit, bool is_wanted_here) override {
    if (kind == Requests::Kind::kReduceScatter) {
      reduce(unit);
      return;
    }
    for (FlatParameter& flat_param : units_[unit]) flat_param.serve_unshard(is_wanted_here);
  }

  const Member& member_at(const Address& address) const {
    return units_[address.unit][address.flat_param].members()[address.member];
  }

  FlatParameterGradients& gradients_at(const Address& address) {
    return gradients_[address.unit][address.flat_param];
  }

  /// Its step is left to the optimizer's.
  void reduce(std::size_t unit) {
    core::Sync sync = sync_;
    sync.early_step = nullptr;
    reductions_.start(unit, units_[unit], gradients_[unit], sync);
  }

  /// Before the host may change an offloaded shard.
  void finish_uploads() const {
    if (offload_) offload_->uploads.synchronize();
  }

  core::DataParallelGroups groups_;
  core::ProcessGroup& process_group_;
  Options options_;
  /// Null unless the shards lie on the CPU.
  std::shared_ptr<OffloadStreams> offload_;
  core::Sync sync_;
  bool is_unsynced_ = false;
  std::vector<core::ModelTensor> tensors_;
  std::deque<Unit> units_;
  std::vector<UnitGradients> gradients_;
  /// By unit: how many of its gradients the running graphs have yet to give.
  std::vector<std::size_t> awaited_;
  /// By parameter.
  std::vector<Address> addresses_;
  Requests& requests_;
  std::int64_t server_;
  Residency residency_;
  Rewrites rewrites_;
  Reductions reductions_;
};

/// Provides one parameter's values. The model may outlive the strategy, hence the weak pointer.
class Fsdp::Parameter final : public core::Provider {
 public:
  Parameter(std::weak_ptr<Fsdp> owner, Address address, std::optional<at::ScalarType> half_type)
      : owner_(std::move(owner)), address_(address), half_type_(half_type) {}

  std::optional<at::ScalarType> half_type() const override { return half_type_; }

  void reserve(const at::Tensor& /*tensor*/) override {
    const std::shared_ptr<Fsdp> fsdp = owner();
    refuse_early_use(fsdp->member_at(address_));
    fsdp->residency_.acquire(address_.unit);
  }

  void acquire(const at::Tensor& tensor) override {
    reserve(tensor);
    auto undo = c10::make_scope_exit([&] { release(/*was_written=*/false); });
    const std::shared_ptr<Fsdp> fsdp = owner();
    FlatParameter& flat_param = flat_param_in(*fsdp);
    if (!fsdp->residency_.is_kept_exact(address_.unit)) {
      flat_param.plan().note_exact_read(address_.member);
    }
    flat_param.require_exact(address_.member);
    undo.release();
  }

  at::Tensor acquire_for_cast(const at::Tensor& tensor) override {
    reserve(tensor);
    FlatParameter& flat_param = flat_param_in(*owner());
    flat_param.plan().note_cast(address_.member);
    return flat_param.values_for_cast(address_.member, tensor);
  }

  void release(bool was_written) override {
    const std::shared_ptr<Fsdp> fsdp = owner_.lock();
    if (was_written) {
      fsdp->rewrites_.note_write(flat_param_in(*fsdp), address_.member,
                                 /*others_may_unshard=*/fsdp->residency_.is_on_request());
    }
    fsdp->residency_.release(address_.unit);
  }

 private:
  std::shared_ptr<Fsdp> owner() const {
    if (auto fsdp = owner_.lock()) return fsdp;
    fail(
        "this model's shards are gone: its Accelerator was destroyed, free_memory() was called, "
        "or prepare() failed. Keep the Accelerator for as long as the model is used");
  }

  FlatParameter& flat_param_in(Fsdp& fsdp) const {
    return fsdp.units_[address_.unit][address_.flat_param];
  }

  std::weak_ptr<Fsdp> owner_;
  Address address_;
  std::optional<at::ScalarType> half_type_;
};

void Fsdp::shard_unit(std::size_t unit, const std::string& path, const Kinds& kinds,
                      const core::LoadShard& load) {
  const std::string name = path.empty() ? "the root unit" : fmt::format("unit '{}'", path);
  Options options = options_;
  // Ranks may use the root at different times, so they could not all-gather it again together.
  if (unit + 1 == units_.size() || may_skip_units()) options.compute_dtype.reset();
  for (const auto& [kind, parameters] : kinds) {
    Address address{unit, units_[unit].size(), 0};
    FlatParameter& flat_param =
        units_[unit].emplace_back(*groups_.shard, options, offload_, name, parameters);
    for (Member& member : flat_param.members()) {
      load(*member.source, member.shard);
      const at::Tensor& parameter = member.source->tensor;
      parameter.mutable_grad().reset();
      // Where it can, it keeps its storage, so that views which the model made of it keep working.
      if (parameter.device() != process_group_.device() || !parameter.is_contiguous() ||
          !core::fills_its_storage(parameter)) {
        parameter.set_data(core::make_hollow(parameter.sizes(),
                                             c10::contiguous_strides(parameter.sizes()),
                                             parameter.scalar_type(), process_group_.device()));
      }
      member.storage = parameter.storage();
      core::bind_provider(
          member.storage,
          std::make_shared<Parameter>(weak_from_this(), address, flat_param.plan().half_type()));
      FlatParameter::hollow_out(member);
      addresses_[member.source - tensors_.data()] = address;
      ++address.member;
    }
    rewrites_.add(flat_param);
    gradients_[unit].emplace_back(groups_, options_, offload_.get(), flat_param);
  }
}

}  // namespace

std::vector<at::Tensor> planned_parameters(const core::NamedTensors& model,
                                           const std::vector<FsdpUnit>& plan) {
  std::unordered_set<const void*> planned;
  for (const FsdpUnit& unit : plan) {
    for (const at::Tensor& parameter : unit.parameters) {
      planned.insert(parameter.unsafeGetTensorImpl());
    }
  }
  std::vector<at::Tensor> parameters = model.parameters;
  std::erase_if(parameters, [&](const at::Tensor& parameter) {
    return !planned.contains(parameter.unsafeGetTensorImpl());
  });
  return parameters;
}

std::shared_ptr<core::Strategy> make_strategy(const core::DataParallelGroups& groups,
                                              const core::NamedTensors& model,
                                              const std::vector<FsdpUnit>& plan,
                                              const Options& options, Requests& requests,
                                              const core::LoadShard& load) {
  refuse_overlaps(model);
  const auto fsdp = std::make_shared<Fsdp>(groups, model, plan, options, requests);
  fsdp->shard(plan, load);
  return fsdp;
}

}  // namespace muster::fsdp

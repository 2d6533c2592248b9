#include "parallel/tensor/tensor_parallel.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/strides.h>

#include <bit>
#include <unordered_map>

#include "base/fail.h"
#include "core/layout/operand_check.h"
#include "core/layout/shard_gradients.h"
#include "core/layout/sliced_tensor.h"
#include "core/tensor/storage.h"
#include "core/text.h"
#include "parallel/tensor/own_rules.h"

// Note [Slices are parameters too]
// Each rank's slice of a parameter is a flat parameter of an inner model, which DDP or FSDP trains
// as they would any other. This strategy stands between the two: it hands the inner one the slices
// of gradients, and shows the inner one's gradients as sliced tensors of the true shapes.
namespace muster::tp {
namespace {

/// One parameter. See Note [Slices are parameters too].
struct SlicedMember {
  core::ModelTensor source;
  core::Slicing slicing;
  at::Tensor inner;
  /// What the optimizer steps: `inner`, or FSDP's shard of it.
  core::Shard shard{};
  /// The parameter's, and what stands behind it.
  c10::Storage storage{};
  std::shared_ptr<core::SlicedStorage> weights{};
  /// Null unless the parameter shows a gradient.
  std::shared_ptr<core::SlicedStorage> gradient{};
  /// Of the memory of the shard's gradient.
  std::shared_ptr<core::ShardGradients> watcher{};

  const at::Tensor& parameter() const { return source.tensor; }

  /// Collective if `whole` is sliced in another way.
  at::Tensor flat_part_of(const at::Tensor& whole) const {
    const core::LocalOperators local;
    const std::string tag = fmt::format("all-gathering the gradient of '{}'", source.name());
    return core::local_part(whole.is_sparse() ? whole.to_dense() : whole, slicing, tag).reshape(-1);
  }
};

/// Which slice each element of the parameter is in.
core::Layout layout_of_slices(const SlicedMember& member) {
  const at::IntArrayRef sizes = member.parameter().sizes();
  const std::int64_t step = c10::contiguous_strides(sizes)[member.slicing.dim];
  return {.count = member.parameter().numel(),
          .slices = member.slicing.owners.scaled(step).shortest_period(),
          .slice_count = member.slicing.group->size()};
}

void require_still_sliced(const SlicedMember& member) {
  if (core::SlicedStorage::of(member.parameter()) == member.weights) return;
  fail(
      "'{}' was given other memory after prepare(), by to(), set_data() or torch::load(), and is "
      "no longer sliced; do that before prepare(), or copy_() the values into it",
      member.source.name());
}

bool is_shown_gradient(const at::Tensor& gradient) {
  const auto sliced = core::SlicedStorage::of(gradient);
  return sliced && sliced->role == core::SlicedStorage::Role::kGradient;
}

class TensorParallel final : public core::Strategy,
                             public std::enable_shared_from_this<TensorParallel> {
 public:
  TensorParallel(const core::Mesh& mesh, const core::NamedTensors& model,
                 const std::vector<SlicedParameter>& parameters, const core::LoadShard& load_part,
                 bool are_sharded, const MakeDataParallel& make_inner)
      : group_(mesh.group({core::kTensorAxis})),
        holders_(are_sharded ? mesh.group({core::kShardAxis, core::kContextAxis, core::kTensorAxis})
                             : group_) {
    core::NamedTensors slices = model;
    slices.tensors.clear();
    slices.parameters.clear();
    std::unordered_map<std::size_t, std::size_t> by_index;
    for (const SlicedParameter& sliced : parameters) {
      const at::Tensor& parameter = sliced.source.tensor;
      by_index.emplace(sliced.source.index, members_.size());
      SlicedMember& member = members_.emplace_back(
          SlicedMember{sliced.source, {&group_, sliced.dim, sliced.owners}, {}});
      const std::int64_t count = layout_of_slices(member).count_of(group_.rank());
      member.inner = are_sharded
                         ? core::make_hollow({count}, {1}, parameter.scalar_type(), group_.device())
                         : at::empty({count}, parameter.options().device(group_.device()));
      member.inner.set_requires_grad(parameter.requires_grad());
      slices.tensors.emplace_back(sliced.source).tensor = member.inner;
      slices.parameters.push_back(member.inner);
    }
    inner_ = make_inner(slices, [&](const core::ModelTensor& slice, const core::Shard& kept) {
      const std::size_t index = by_index.at(slice.index);
      load(members_[index], kept, load_part);
      if (parameters[index].is_vocabulary) {
        const at::Tensor& parameter = members_[index].parameter();
        core::keys_of(parameter) = parameter.key_set().add(core::kVocabularyKey);
      }
    });
    for (const SlicedMember& member : members_) {
      core::refuse_outdated_reads(member.shard.local, member.parameter(), member.source.name(),
                                  &is_shown_gradient);
    }
  }

  core::Rider& rider() override { return inner_->rider(); }

  const core::Shard* shard_of(std::size_t parameter) const override {
    const SlicedMember* member = &members_[parameter];
    require_still_sliced(*member);
    inner_->shard_of(parameter);  // It waits for copies of an offloaded shard.
    return &member->shard;
  }

  void settle_gradients() override {
    pull_gradients();
    inner_->settle_gradients();
    show_gradients();
  }
  void settle_held() override {
    for (const SlicedMember& member : members_) member.weights->write_back_changes();
    inner_->settle_held();
  }
  void settle_weights() override {
    inner_->settle_weights();
    for (const SlicedMember& member : members_) member.weights->refresh(kHoldTag);
  }
  std::shared_ptr<void> hold(std::size_t parameter) override {
    const SlicedMember* member = &members_[parameter];
    // So that the end of the scope takes no collective.
    std::shared_ptr<void> inner = inner_->hold(parameter);
    member->weights->hold(member->storage, kHoldTag);
    member->weights->watch();
    return {this, [self = shared_from_this(), member, inner](void* /*unused*/) {
              member->weights->write_back_changes();
              member->weights->release(member->storage);
            }};
  }

  void set_sync(core::Sync sync) override { inner_->set_sync(sync); }
  bool shares() const override { return inner_->shares(); }
  bool is_unsynced() const override { return inner_->is_unsynced(); }
  void average_replicas() override { inner_->average_replicas(); }
  void scale_unsynced(double factor) override { inner_->scale_unsynced(factor); }
  void clear_unsynced(std::size_t parameter) override { inner_->clear_unsynced(parameter); }

  void share_assigned() override {
    pull_gradients();
    for (const SlicedMember& member : members_) {
      if (member.watcher) member.weights->note_operand(member.watcher->factors());
    }
    inner_->share_assigned();
    for (const SlicedMember& member : members_) {
      if (member.watcher) member.watcher->take_factors();
    }
    show_gradients();
  }
  void accept_gradients() override { inner_->accept_gradients(); }

  void report_writes() override { inner_->report_writes(); }
  void settle_writes(bool replicas_stay_apart) override {
    inner_->settle_writes(replicas_stay_apart);
    require_same_writes();
  }
  void note_new_values(std::size_t parameter) override { inner_->note_new_values(parameter); }

  void backward_started() override {
    std::ranges::for_each(members_, require_still_sliced);
    pull_gradients();
    inner_->backward_started();
  }
  void gradients_expected(const std::vector<std::size_t>& parameters) override {
    inner_->gradients_expected(parameters);
  }
  void gradient_arrived(std::size_t parameter, const core::NewGradient& gradient) override {
    const at::Tensor& whole = gradient.values;
    inner_->gradient_arrived(
        parameter,
        {whole.defined() ? members_[parameter].flat_part_of(whole) : whole, gradient.factor});
  }
  void backward_finished() override {
    inner_->backward_finished();
    show_gradients();
  }

 private:
  static constexpr const char* kHoldTag = "all-gathering for full_weights()";

  /// Collective. Fills `kept`, which is what the inner strategy keeps of the slice, and then takes
  /// the parameter's own memory.
  void load(SlicedMember& member, const core::Shard& kept, const core::LoadShard& load_part) {
    const core::Layout slices = layout_of_slices(member);
    member.shard = {slices, kept.local, &holders_};
    if (!kept.layout.runs.empty()) {
      // Slices of unequal sizes lie differently in their flat buffers.
      const core::FlatPlace& own = kept.layout.runs.front();
      const auto places = core::gather_numbers(
          group_, "placing a slice",
          {static_cast<std::size_t>(own.first), static_cast<std::size_t>(own.per_rank)});
      for (int rank = 0; rank < group_.size(); ++rank) {
        member.shard.layout.runs.push_back({static_cast<std::int64_t>(places[0][rank]),
                                            static_cast<std::int64_t>(places[1][rank])});
      }
      member.shard.layout.run_count = kept.layout.run_count;
    }
    load_part(member.source, member.shard);

    const at::Tensor& parameter = member.parameter();
    parameter.mutable_grad().reset();
    if (parameter.device() != group_.device() || !parameter.is_contiguous() ||
        !core::fills_its_storage(parameter)) {
      parameter.set_data(core::make_hollow(parameter.sizes(),
                                           c10::contiguous_strides(parameter.sizes()),
                                           parameter.scalar_type(), group_.device()));
    }
    member.storage = parameter.storage();
    member.weights = std::make_shared<core::SlicedStorage>(
        core::Shard{slices, member.inner, &group_}, core::SlicedStorage::Role::kParameter,
        member.source.name());
    core::SlicedStorage::bind(parameter, member.weights);
  }

  /// Tells the inner model what the program has done to the parameters' gradients.
  void pull_gradients() {
    for (SlicedMember& member : members_) {
      const at::Tensor& parameter = member.parameter();
      if (core::can_train(parameter)) member.inner.set_requires_grad(parameter.requires_grad());
      at::Tensor& shown = parameter.mutable_grad();
      if (shown.defined() && member.gradient && core::SlicedStorage::of(shown) == member.gradient) {
        // It has been cleared through the optimizer. The inner strategy would take it for one that
        // the program has kept.
        if (member.shard.local.mutable_grad().defined() || inner_->is_unsynced()) continue;
      } else if (shown.defined()) {
        if (shown.sizes() != parameter.sizes()) {
          fail("'{}' has the shape {}, but was assigned a gradient of shape {}",
               member.source.name(), core::shape_text(parameter.sizes()),
               core::shape_text(shown.sizes()));
        }
        const c10::InferenceMode ordinary_tensors(false);
        const core::LocalOperators local;
        if (!core::SlicedStorage::of_hollow(shown)) member.weights->note_operand(shown);
        member.inner.mutable_grad() = member.flat_part_of(shown).clone();
      } else if (member.gradient) {
        member.inner.mutable_grad().reset();
      }
      shown.reset();
      member.gradient.reset();
    }
  }

  void show_gradients() {
    const c10::InferenceMode ordinary_tensors(false);
    for (SlicedMember& member : members_) {
      if (const at::Tensor& part = member.shard.local.mutable_grad(); part.defined()) {
        member.watcher = core::ShardGradients::watch(holders_, part);
        member.watcher->add_slot(part);
        core::intercept_wherever_used(part);
      }
      const at::Tensor& slice = member.inner.mutable_grad();
      if (member.gradient && member.gradient->shard.local.is_same(slice)) continue;
      const at::Tensor& parameter = member.parameter();
      at::Tensor& shown = parameter.mutable_grad();
      shown.reset();
      member.gradient.reset();
      if (!slice.defined()) continue;
      shown = core::make_hollow(parameter.sizes(), parameter.strides(), slice.scalar_type(),
                                parameter.device());
      member.gradient = std::make_shared<core::SlicedStorage>(
          core::Shard{member.weights->shard.layout, slice, &group_},
          core::SlicedStorage::Role::kGradient, member.source.name());
      core::SlicedStorage::bind(shown, member.gradient);
    }
  }

  /// Collective. A write that only some ranks make would change only their slices.
  void require_same_writes() const {
    std::vector<std::size_t> numbers;
    numbers.reserve(2 * members_.size());
    for (const SlicedMember& member : members_) {
      std::uint64_t writes = member.weights->writes;
      double operands = std::exchange(member.weights->operands, 0);
      if (member.gradient) {
        writes ^= (member.gradient->writes + 1) << 32;
        operands += std::exchange(member.gradient->operands, 0);
      }
      numbers.insert(numbers.end(), {writes, std::bit_cast<std::size_t>(operands)});
    }
    const auto all = core::gather_numbers(group_, "comparing writes to sliced parameters", numbers);
    for (std::size_t i = 0; i < members_.size(); ++i) {
      const auto [fewest, most] = std::ranges::minmax(all[2 * i]);
      // The bits of positive numbers have their order. Unlike processors may round differently.
      const auto [low, high] = std::ranges::minmax(all[(2 * i) + 1]);
      if (fewest == most && std::bit_cast<double>(low) >= 0.999 * std::bit_cast<double>(high)) {
        continue;
      }
      fail(
          "the ranks of a tensor-parallel group have changed '{}' or its gradient in different "
          "ways, and each has only a slice of it; make the same changes on all ranks, and take "
          "norms from the model's parameters and not from the optimizer's groups",
          members_[i].source.name());
    }
  }

  core::ProcessGroup& group_;
  /// The ranks that hold one copy of the model.
  core::ProcessGroup& holders_;
  std::vector<SlicedMember> members_;
  std::shared_ptr<core::Strategy> inner_;
};

}  // namespace

std::shared_ptr<core::Strategy> make_strategy(const core::Mesh& mesh,
                                              const core::NamedTensors& model,
                                              const std::vector<SlicedParameter>& parameters,
                                              const core::LoadShard& load_part, bool are_sharded,
                                              const MakeDataParallel& make_inner) {
  install_rules();
  core::start_spot_checks();
  return std::make_shared<TensorParallel>(mesh, model, parameters, load_part, are_sharded,
                                          make_inner);
}

}  // namespace muster::tp

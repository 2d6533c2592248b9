#include "runtime/models/distribute.h"

#include <fmt/ranges.h>

#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "core/model/loader.h"
#include "core/quant/quantized.h"
#include "core/text.h"
#include "ddp/ddp.h"
#include "fsdp/fsdp.h"
#include "parallel/tensor/tensor_parallel.h"
#include "runtime/models/stage_loader.h"
#include "runtime/step/training_settings.h"

namespace muster::detail {
namespace {

using Addresses = std::unordered_set<const void*>;

/// Some of the model's parameters, with their names.
std::vector<Replicated> with_names(const core::NamedTensors& named_tensors,
                                   const std::vector<at::Tensor>& parameters) {
  std::unordered_map<const void*, std::string> names;
  for (const core::ModelTensor& entry : named_tensors.tensors) {
    names.emplace(entry.tensor.unsafeGetTensorImpl(), entry.name());
    for (const at::Tensor& twin : entry.twins) {
      names.emplace(twin.unsafeGetTensorImpl(), entry.names.back());
    }
  }
  std::vector<Replicated> named;
  named.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) {
    named.push_back({fmt::format("'{}'", names.at(parameter.unsafeGetTensorImpl())), parameter});
  }
  return named;
}

/// The same units, with what `replace` gives for each parameter. It may give an undefined tensor.
std::vector<FsdpUnit> map_units(const std::vector<FsdpUnit>& units,
                                const std::function<at::Tensor(const at::Tensor&)>& replace) {
  std::vector<FsdpUnit> mapped;
  for (const FsdpUnit& unit : units) {
    FsdpUnit own{unit.name, {}};
    for (const at::Tensor& parameter : unit.parameters) {
      if (at::Tensor other = replace(parameter); other.defined()) own.parameters.push_back(other);
    }
    if (!own.parameters.empty() || &unit == &units.back()) mapped.push_back(std::move(own));
  }
  return mapped;
}

std::int64_t elements_in(const std::vector<at::Tensor>& tensors) {
  std::int64_t count = 0;
  for (const at::Tensor& tensor : tensors) count += tensor.numel();
  return count;
}

class Distributor {
 public:
  explicit Distributor(const Distribution& order)
      : order_(order),
        named_tensors_(order.named_tensors),
        sharding_(fsdp_options(order.settings, order.job, order.options.plan)),
        shard_size_(shard_size(order.settings, order.job, order.options.plan)),
        mesh_(order.job.mesh(order.world, shard_size_)),
        loader_(order.world, order.named_tensors, order.options) {
    if (sharding_) all_units_ = fsdp::plan_units(order.module, order.settings);
    if (order.job.settings.tp_size > 1) all_slices_ = choose_slices();
  }

  std::vector<std::unique_ptr<DistributedModel>> run() && {
    order_.placement.empty() ? spread(named_tensors_.parameters) : spread_stages();
    for (const core::ModelTensor& entry : named_tensors_.tensors) {
      if (!entry.is_parameter) loader_.load_whole(entry);
    }
    loader_.finish();
    for (const core::ModelTensor& entry : named_tensors_.tensors) {
      if (!entry.quantized.defined()) continue;
      core::Quantized::follow_packed(entry.quantized, entry.quantized.scalar_type());
    }
    if (!sharding_ && divided_.empty() && !stages_ && !order_.world.device().is_cpu()) {
      // Its tensors are there already, but a module may do more: an RNN packs its weights for
      // cuDNN.
      const_cast<torch::nn::Module&>(order_.module).to(order_.world.device());
    }
    std::vector<std::unique_ptr<DistributedModel>> models;
    models.reserve(makers_.size());
    for (const auto& make : makers_) models.push_back(make());
    return models;
  }

 private:
  bool is_divided(const at::Tensor& tensor) const {
    return divided_.contains(tensor.unsafeGetTensorImpl());
  }

  /// Each rank's own parameters come first, and then those that are tied across ranks.
  void spread_stages() {
    const int size = order_.job.stage_size();
    StageLoader& loader = stages_.emplace(order_.world, loader_, named_tensors_, size);
    std::map<std::pair<std::size_t, std::vector<int>>, std::vector<at::Tensor>> by_stages;
    for (int stage = 0; stage < order_.job.settings.pp_size; ++stage) by_stages[{1, {stage}}];
    for (const core::ModelTensor& entry : named_tensors_.tensors) {
      const std::vector<int>& stages = order_.placement[entry.index];
      if (entry.is_parameter) by_stages[{stages.size(), stages}].push_back(entry.tensor);
    }
    for (const auto& [key, parameters] : by_stages) {
      loader.take_turn(key.second, [&, &stages = key.second, &own = parameters] {
        std::vector<int> ranks;
        for (const int stage : stages) {
          for (int rank = 0; rank < size; ++rank) ranks.push_back((stage * size) + rank);
        }
        mesh_ = order_.job.mesh(order_.world.subgroup(ranks), shard_size_);
        spread(own);
      });
    }
    std::vector<pp::StagedParameter> all;
    std::vector<at::Tensor> others;
    for (const core::ModelTensor& entry : named_tensors_.tensors) {
      if (!entry.is_parameter) continue;
      all.push_back({entry, loader.layout_of(entry)});
      if (all.back().layout.replica_of(order_.world.rank()) < 0) others.push_back(entry.tensor);
    }
    core::ProcessGroup& world = order_.world;
    add({&world, &world, &world.subgroup({world.rank()})},
        [&world, all] { return pp::make_strategy(world, all); }, others, {});
  }

  bool is_tied_across_stages() const { return stages_ && mesh_.axes().front().size > 1; }

  /// Over the ranks of `mesh_`.
  void spread(const std::vector<at::Tensor>& parameters) {
    Addresses held;
    for (const at::Tensor& parameter : parameters) held.insert(parameter.unsafeGetTensorImpl());
    const auto is_held = [&](const at::Tensor& one) {
      return held.contains(one.unsafeGetTensorImpl());
    };
    units_ = map_units(all_units_,
                       [&](const at::Tensor& one) { return is_held(one) ? one : at::Tensor(); });
    // Stages use them at different times, and only the root unit waits for the end of a pass.
    if (sharding_ && is_tied_across_stages()) {
      units_ = {{"", fsdp::planned_parameters(named_tensors_, units_)}};
    }
    std::vector<tp::SlicedParameter> sliced = all_slices_;
    std::erase_if(sliced,
                  [&](const tp::SlicedParameter& one) { return !is_held(one.source.tensor); });
    if (!sliced.empty()) slice(sliced);

    // The buffers go with a strategy in which all ranks of a stage meet.
    bool has_buffers =
        order_.options.broadcast_buffers && mesh_.all().size() > 1 && !is_tied_across_stages();
    const bool shards = sharding_ && (sliced.empty() || is_rest_worth_sharding(parameters));
    if (shards) {
      const core::DataParallelGroups ranks = groups(/*of_slices=*/false);
      auto strategy =
          shard(ranks, named_tensors_, units_, std::bind_front(&Distributor::load_shard, this));
      const std::vector<at::Tensor> sharded = fsdp::planned_parameters(named_tensors_, units_);
      for (const at::Tensor& parameter : sharded) divided_.insert(parameter.unsafeGetTensorImpl());
      add(ranks, [strategy] { return strategy; }, sharded,
          {.is_fsdp = true, .has_buffers = std::exchange(has_buffers, false)});
    }
    for (const core::ModelTensor& entry : named_tensors_.tensors) {
      if (!entry.is_parameter || !is_held(entry.tensor) || is_divided(entry.tensor)) continue;
      stages_ ? stages_->load_whole(entry) : loader_.load_whole(entry);
    }
    std::vector<at::Tensor> whole = parameters;
    std::erase_if(whole, [&](const at::Tensor& tensor) { return is_divided(tensor); });
    if (order_.world.size() == 1 || (shards && whole.empty())) return;
    ddp::Options options = ddp_options(order_.settings);
    options.reduces_last = makers_.empty() ? order_.reduces_last : [] { return true; };
    core::ProcessGroup& ranks = mesh_.all();
    add(core::DataParallelGroups::replicas(ranks),
        [&ranks, whole, options] { return ddp::make_strategy(ranks, whole, options); }, whole,
        {.has_buffers = has_buffers});
  }

  void load_shard(const core::ModelTensor& entry, const core::Shard& part) {
    stages_ ? stages_->load_shard(entry, part) : loader_.load_shard(entry, part);
  }

  /// A parameter that is not sliced has its replicas along the tensor axis too. Averaging over
  /// those keeps them alike where kernels are not deterministic. FSDP shards along the context
  /// axis.
  core::DataParallelGroups groups(bool of_slices) const {
    std::vector<std::string_view> replicas = {core::kPipelineAxis, core::kReplicateAxis};
    std::vector<std::string_view> shards = {core::kShardAxis};
    (sharding_ ? shards : replicas).push_back(core::kContextAxis);
    if (!of_slices) replicas.push_back(core::kTensorAxis);
    std::vector<std::string_view> all = replicas;
    all.insert(all.end(), shards.begin(), shards.end());
    return {&mesh_.group(all), &mesh_.group(shards), &mesh_.group(replicas)};
  }

  std::shared_ptr<core::Strategy> shard(const core::DataParallelGroups& ranks,
                                        const core::NamedTensors& model,
                                        const std::vector<FsdpUnit>& units,
                                        const core::LoadShard& load) const {
    fsdp::Options options = *sharding_;
    options.may_skip_units =
        !is_tied_across_stages() &&
        order_.options.plan.may_skip_units.value_or(fsdp::has_experts(units, model));
    return fsdp::make_strategy(ranks, model, units, options, order_.requests, load);
  }

  struct Traits {
    bool is_fsdp = false;
    bool has_buffers = false;
  };

  /// The model is made once all tensors have their places and their values.
  void add(const core::DataParallelGroups& ranks,
           const std::function<std::shared_ptr<core::Strategy>()>& make_strategy,
           const std::vector<at::Tensor>& parameters, Traits traits) {
    const int tied_stages = is_tied_across_stages() ? mesh_.axes().front().size : 1;
    makers_.emplace_back([=, this, &stage = mesh_.all()] {
      auto model = std::make_unique<DistributedModel>(
          ranks, make_strategy(), with_names(named_tensors_, parameters), traits.is_fsdp,
          traits.has_buffers ? std::make_unique<SharedBuffers>(stage, order_.module) : nullptr);
      if (stages_) model->place_on_stages(layouts_of(parameters), tied_stages);
      return model;
    });
  }

  std::vector<core::Layout> layouts_of(const std::vector<at::Tensor>& parameters) const {
    std::vector<core::Layout> layouts;
    auto entry = named_tensors_.tensors.begin();
    for (const at::Tensor& parameter : parameters) {
      while (!entry->tensor.is_same(parameter)) ++entry;
      layouts.push_back(stages_.value().layout_of(*entry));
    }
    return layouts;
  }

  std::vector<tp::SlicedParameter> choose_slices() const {
    const ParallelPlan& plan = order_.options.plan;
    const int ranks = order_.job.settings.tp_size;
    for (const core::ModelTensor& entry : named_tensors_.tensors) {
      if (!entry.quantized.defined()) continue;
      fail("'{}' is quantised, and cannot be sliced; give --use-fsdp in place of --tp-size",
           entry.name());
    }
    const std::vector<ModuleStyle> styles =
        plan.tensor_styles ? *plan.tensor_styles
                           : tp::find_styles(order_.module, ranks, plan.head_width);
    if (!plan.tensor_styles && order_.world.rank() == 0) {
      core::warn(styles.empty()
                     ? "tensor parallelism knows no layer of this model, so each rank of a group "
                       "computes all of it; name its layers in ParallelPlan::tensor_styles"
                     : fmt::format("the tensor-parallel plan, on the mesh {}:\n  {}", mesh_.text(),
                                   fmt::join(tp::describe_styles(styles), "\n  ")));
    }
    std::vector<tp::SlicedParameter> sliced =
        tp::slice_parameters(order_.module, named_tensors_, styles, ranks);
    if (!sharding_) return sliced;
    // What FSDP is to ignore stays whole.
    Addresses planned;
    for (const at::Tensor& parameter : fsdp::planned_parameters(named_tensors_, all_units_)) {
      planned.insert(parameter.unsafeGetTensorImpl());
    }
    std::erase_if(sliced, [&](const tp::SlicedParameter& one) {
      return !planned.contains(one.source.tensor.unsafeGetTensorImpl());
    });
    return sliced;
  }

  /// Adds the tensor-parallel strategy, and takes its parameters out of the units.
  void slice(const std::vector<tp::SlicedParameter>& sliced) {
    std::vector<at::Tensor> parameters;
    std::unordered_map<const void*, std::size_t> places;
    bool are_even = true;
    for (const tp::SlicedParameter& one : sliced) {
      places.emplace(one.source.tensor.unsafeGetTensorImpl(), parameters.size());
      divided_.insert(one.source.tensor.unsafeGetTensorImpl());
      parameters.push_back(one.source.tensor);
      for (int rank = 1; rank < order_.job.settings.tp_size; ++rank) {
        are_even &= one.owners.count_of(rank) == one.owners.count_of(0);
      }
    }
    const core::DataParallelGroups ranks = groups(/*of_slices=*/true);
    const auto make_inner = [&](const core::NamedTensors& slices, const core::LoadShard& load) {
      if (sharding_) {
        const auto units = map_units(units_, [&](const at::Tensor& parameter) {
          const auto place = places.find(parameter.unsafeGetTensorImpl());
          return place != places.end() ? slices.parameters[place->second] : at::Tensor();
        });
        return shard(ranks, slices, units, load);
      }
      for (const core::ModelTensor& entry : slices.tensors) {
        load(entry, {{.count = entry.tensor.numel()}, entry.tensor, ranks.shard});
      }
      ddp::Options options = ddp_options(order_.settings);
      // Uneven slices make other buckets on each rank of a tensor-parallel group, which would not
      // be complete at the same points between its all-reduces.
      options.reduces_last = are_even ? order_.reduces_last : [] { return true; };
      return ddp::make_strategy(*ranks.all, slices.parameters, options);
    };
    auto strategy = tp::make_strategy(mesh_, named_tensors_, sliced,
                                      std::bind_front(&Distributor::load_shard, this),
                                      sharding_.has_value(), make_inner);
    add(ranks, [strategy] { return strategy; }, parameters, {.is_fsdp = sharding_.has_value()});
    units_ = map_units(units_, [&](const at::Tensor& parameter) {
      return is_divided(parameter) ? at::Tensor() : parameter;
    });
  }

  /// Beside slices. Norms and biases are too little for an all-gather in each block.
  bool is_rest_worth_sharding(const std::vector<at::Tensor>& parameters) const {
    const std::int64_t holders =
        mesh_.group({core::kShardAxis, core::kContextAxis, core::kTensorAxis}).size();
    return 20 * holders * elements_in(fsdp::planned_parameters(named_tensors_, units_)) >
           elements_in(parameters);
  }

  const Distribution& order_;
  const core::NamedTensors& named_tensors_;
  std::optional<fsdp::Options> sharding_;
  int shard_size_;
  /// In a pipeline, that of the stages whose turn it is.
  core::Mesh mesh_;
  core::WeightLoader loader_;
  /// Empty unless it is one.
  std::optional<StageLoader> stages_;
  std::vector<FsdpUnit> all_units_;
  std::vector<tp::SlicedParameter> all_slices_;
  /// Of the parameters that are being spread.
  std::vector<FsdpUnit> units_;
  /// The parameters that are sliced or sharded.
  Addresses divided_;
  std::vector<std::function<std::unique_ptr<DistributedModel>()>> makers_;
};

}  // namespace

std::vector<std::string> describe_parallel_plan(const ParallelPlan& plan) {
  std::vector<std::string> lines = {
      plan.dp_shard_size ? fmt::format("dp_shard_size = {}", *plan.dp_shard_size)
                         : "no dp_shard_size",
      plan.may_skip_units ? fmt::format("may_skip_units = {}", *plan.may_skip_units)
                          : "no may_skip_units",
      fmt::format("head_width = {}", plan.head_width),
      plan.tensor_styles ? "tensor styles of its own" : "no tensor styles"};
  for (const ModuleStyle& style : plan.tensor_styles.value_or(std::vector<ModuleStyle>())) {
    lines.push_back(fmt::format("{} ({})", tp::describe_styles({style}).front(), style.modules));
  }
  return lines;
}

std::vector<std::unique_ptr<DistributedModel>> distribute(const Distribution& order) {
  return Distributor(order).run();
}

}  // namespace muster::detail

namespace muster {

std::ostream& operator<<(std::ostream& stream, const ParallelPlan& plan) {
  return stream << fmt::to_string(fmt::join(detail::describe_parallel_plan(plan), "\n"));
}

}  // namespace muster

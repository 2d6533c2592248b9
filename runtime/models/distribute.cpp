#include "runtime/models/distribute.h"

#include <fmt/ranges.h>

#include <unordered_map>
#include <unordered_set>

#include "core/model/loader.h"
#include "core/text.h"
#include "ddp/ddp.h"
#include "fsdp/fsdp.h"
#include "parallel/tensor/tensor_parallel.h"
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
        mesh_(
            order.job.mesh(order.world, shard_size(order.settings, order.job, order.options.plan))),
        loader_(order.world, order.named_tensors, order.options) {
    if (sharding_) units_ = fsdp::plan_units(order.module, order.settings);
  }

  std::vector<std::unique_ptr<DistributedModel>> run() && {
    core::ProcessGroup& world = order_.world;
    if (order_.job.settings.tp_size > 1) slice();

    std::shared_ptr<core::Strategy> sharding;
    std::vector<at::Tensor> sharded;
    if (sharding_ && (models_.empty() || is_rest_worth_sharding())) {
      sharding =
          shard(groups(/*of_slices=*/false), named_tensors_, units_,
                [&](const auto& entry, const auto& part) { loader_.load_shard(entry, part); });
      sharded = fsdp::planned_parameters(named_tensors_, units_);
      for (const at::Tensor& parameter : sharded) divided_.insert(parameter.unsafeGetTensorImpl());
    }
    for (const core::ModelTensor& entry : named_tensors_.tensors) {
      if (!is_divided(entry.tensor)) loader_.load_whole(entry);
    }
    loader_.finish();
    if (!sharding && models_.empty() && !world.device().is_cpu()) {
      // Its tensors are there already, but a module may do more: an RNN packs its weights for
      // cuDNN.
      const_cast<torch::nn::Module&>(order_.module).to(world.device());
    }

    std::unique_ptr<SharedBuffers> buffers;
    if (order_.options.broadcast_buffers && world.size() > 1) {
      buffers = std::make_unique<SharedBuffers>(world, order_.module);
    }
    // The buffers go with a strategy in which all ranks meet.
    if (sharding) {
      add(groups(/*of_slices=*/false), sharding, sharded, /*is_fsdp=*/true,
          std::exchange(buffers, nullptr));
    }
    std::vector<at::Tensor> whole = named_tensors_.parameters;
    std::erase_if(whole, [&](const at::Tensor& tensor) { return is_divided(tensor); });
    if (world.size() > 1 && (!sharding || !whole.empty())) {
      ddp::Options options = ddp_options(order_.settings);
      options.reduces_last = models_.empty() ? order_.reduces_last : [] { return true; };
      add(core::DataParallelGroups::replicas(world), ddp::make_strategy(world, whole, options),
          whole,
          /*is_fsdp=*/false, std::move(buffers));
    }
    return std::move(models_);
  }

 private:
  bool is_divided(const at::Tensor& tensor) const {
    return divided_.contains(tensor.unsafeGetTensorImpl());
  }

  /// A parameter that is not sliced has its replicas along the tensor axis too. Averaging over
  /// those keeps them alike where kernels are not deterministic.
  core::DataParallelGroups groups(bool of_slices) const {
    std::vector<std::string_view> replicas = {core::kReplicateAxis};
    if (!of_slices) replicas.push_back(core::kTensorAxis);
    std::vector<std::string_view> all = replicas;
    all.push_back(core::kShardAxis);
    return {&mesh_.group(all), &mesh_.group({core::kShardAxis}), &mesh_.group(replicas)};
  }

  std::shared_ptr<core::Strategy> shard(const core::DataParallelGroups& ranks,
                                        const core::NamedTensors& model,
                                        const std::vector<FsdpUnit>& units,
                                        const core::LoadShard& load) const {
    fsdp::Options options = *sharding_;
    options.may_skip_units =
        order_.options.plan.may_skip_units.value_or(fsdp::has_experts(units, model));
    return fsdp::make_strategy(ranks, model, units, options, order_.requests, load);
  }

  void add(const core::DataParallelGroups& ranks, std::shared_ptr<core::Strategy> strategy,
           const std::vector<at::Tensor>& parameters, bool is_fsdp,
           std::unique_ptr<SharedBuffers> buffers) {
    models_.push_back(std::make_unique<DistributedModel>(ranks, std::move(strategy),
                                                         with_names(named_tensors_, parameters),
                                                         is_fsdp, std::move(buffers)));
  }

  std::vector<tp::SlicedParameter> choose_slices() const {
    const ParallelPlan& plan = order_.options.plan;
    const int ranks = order_.job.settings.tp_size;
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
    for (const at::Tensor& parameter : fsdp::planned_parameters(named_tensors_, units_)) {
      planned.insert(parameter.unsafeGetTensorImpl());
    }
    std::erase_if(sliced, [&](const tp::SlicedParameter& one) {
      return !planned.contains(one.source.tensor.unsafeGetTensorImpl());
    });
    return sliced;
  }

  /// Adds the tensor-parallel strategy, and takes its parameters out of the units.
  void slice() {
    const std::vector<tp::SlicedParameter> sliced = choose_slices();
    if (sliced.empty()) return;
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
    add(ranks,
        tp::make_strategy(mesh_, named_tensors_, sliced, loader_, sharding_.has_value(),
                          make_inner),
        parameters, sharding_.has_value(), nullptr);
    units_ = map_units(units_, [&](const at::Tensor& parameter) {
      return is_divided(parameter) ? at::Tensor() : parameter;
    });
  }

  /// Beside slices. Norms and biases are too little for an all-gather in each block.
  bool is_rest_worth_sharding() const {
    const std::int64_t holders = mesh_.group({core::kShardAxis, core::kTensorAxis}).size();
    return 20 * holders * elements_in(fsdp::planned_parameters(named_tensors_, units_)) >
           elements_in(named_tensors_.parameters);
  }

  const Distribution& order_;
  const core::NamedTensors& named_tensors_;
  std::optional<fsdp::Options> sharding_;
  core::Mesh mesh_;
  core::WeightLoader loader_;
  std::vector<FsdpUnit> units_;
  /// The parameters that are sliced or sharded.
  Addresses divided_;
  std::vector<std::unique_ptr<DistributedModel>> models_;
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

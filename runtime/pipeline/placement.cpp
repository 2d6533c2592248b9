#include "runtime/pipeline/placement.h"

#include <set>
#include <unordered_map>

#include "base/fail.h"
#include "base/mesh_sizes.h"
#include "base/planned_settings.h"
#include "core/model/module_tree.h"
#include "core/tensor/adapter.h"
#include "core/text.h"

namespace muster::detail {

// The public type and that of the settings are cast into each other.
static_assert(static_cast<ScheduleKind>(StageSchedule::kInterleaved) ==
                  ScheduleKind::kInterleaved &&
              static_cast<ScheduleKind>(StageSchedule::kZeroBubble) == ScheduleKind::kZeroBubble);

namespace {

int microbatches_for(const std::optional<int>& given, const Job& job,
                     const std::string& indivisible) {
  const int stages = job.settings.pp_size;
  if (indivisible.empty()) return given.value_or(stages > 1 ? kMicrobatchesPerStage * stages : 1);
  if (job.membership.rank == 0 && given > 1) {
    core::warn(fmt::format("in micro-batches the model does not train as on whole ones, because {}",
                           indivisible));
  } else if (job.membership.rank == 0 && !given && stages > 1) {
    core::warn(fmt::format(
        "batches go through the pipeline whole, so one stage works at a time, because {}. "
        "--pp-microbatches cuts them anyway, and trains on the mean of the parts' losses",
        indivisible));
  }
  return given.value_or(1);
}

}  // namespace

std::string why_indivisible(ModuleRef model, const Layers& layers) {
  if (!layers.indivisible.empty()) return layers.indivisible;
  const core::ModuleTree tree(model);
  for (const core::ModuleTree* module : tree.modules()) {
    const bool counts = std::ranges::any_of(module->buffers, [](const auto& buffer) {
      return buffer.path.ends_with("num_batches_tracked");
    });
    if (counts || module->class_name.starts_with("BatchNorm")) {
      return "its batch norms take statistics over the rows";
    }
  }
  return {};
}

PipelineOptions completed(PipelineOptions options, const Job& job, ModuleRef model,
                          const Layers& layers) {
  const Settings& settings = job.settings;
  options.microbatches =
      microbatches_for(options.microbatches ? options.microbatches : settings.pp_microbatches, job,
                       why_indivisible(model, layers));
  if (*options.microbatches < 1) {
    fail("a pipeline was given {} micro-batches; it needs 1 or more", *options.microbatches);
  }
  if (options.cuts.empty()) options.cuts = settings.pp_cuts;
  if (!options.schedule) options.schedule = static_cast<ScheduleKind>(settings.pp_schedule);
  if (!options.make_schedule || settings.pp_size == 1) {
    options.make_schedule = std::bind_front(
        make_schedule, settings.pp_size > 1 ? *options.schedule : ScheduleKind::k1F1B);
  }
  return options;
}

pp::Cuts choose_cuts(const Layers& layers, const PipelineOptions& options, const Job& job) {
  if (layers.list.empty() ||
      !std::ranges::all_of(layers.list, [](const Layer& one) { return !!one.run; })) {
    fail("a pipeline needs at least one layer, and each needs a function to run");
  }
  const int ranks = job.settings.pp_size;
  pp::Cuts cuts = pp::named_cuts(layers.list, options.cuts);
  if (ranks == 1) return {0, layers.list.size()};
  if (!options.cuts.empty()) {
    if (options.schedule == ScheduleKind::kInterleaved && std::ssize(options.cuts) + 1 == ranks) {
      fail(
          "an interleaved schedule needs two stages on each of the {} ranks; give {} cuts, and not "
          "{}",
          ranks, (2 * ranks) - 1, options.cuts.size());
    }
    if ((options.cuts.size() + 1) % ranks == 0) return cuts;
    fail("{} cuts make {} stages, which {} pipeline ranks cannot share equally; give {} or {}",
         options.cuts.size(), options.cuts.size() + 1, ranks, ranks - 1, (2 * ranks) - 1);
  }
  const int each = options.schedule == ScheduleKind::kInterleaved ? 2 : 1;
  const int most = pp::max_stages(layers.list);
  if (ranks * each <= most) return pp::balanced_cuts(layers.list, ranks * each);
  fail("--pp-size {} needs {} stages{}, but the model has only {} layers to make them of; {}",
       ranks, ranks * each, each > 1 ? " for an interleaved schedule" : "", most,
       meshes_that_fit(job.settings, job.membership.size, std::max(most / each, 1)));
}

StagePlacement place_tensors(const core::NamedTensors& model, const Layers& layers,
                             const pp::Cuts& cuts, int ranks) {
  std::unordered_map<const void*, std::size_t> places;
  for (const core::ModelTensor& entry : model.tensors) {
    if (entry.is_parameter && !entry.twins.empty() && ranks > 1) {
      fail(
          "'{}' and '{}' are different tensors on the same memory, which a pipeline cannot place; "
          "make them one with muster::tie_weights, or clone one",
          entry.name(), entry.names.back());
    }
    places[entry.shown().unsafeGetTensorImpl()] = entry.index;
    for (const at::Tensor& twin : entry.twins) places[twin.unsafeGetTensorImpl()] = entry.index;
  }
  std::vector<std::set<int>> users(model.tensors.size());
  for (std::size_t i = 0; i < layers.list.size(); ++i) {
    const auto stage = static_cast<int>(std::ranges::upper_bound(cuts, i) - cuts.begin()) - 1;
    const auto use = [&](const at::Tensor& tensor) {
      const auto place = places.find(tensor.unsafeGetTensorImpl());
      if (place == places.end()) {
        fail(
            "the layer '{}' lists a tensor of shape {} that is not in the model; register it there",
            layers.list[i].name, core::shape_text(tensor.sizes()));
      }
      users[place->second].insert(stage % ranks);
    };
    for (const at::Tensor& tensor : layers.list[i].tensors) {
      use(tensor);
      if (const auto adapter = core::adapter_of(tensor)) {
        use(adapter->down);
        use(adapter->up);
      }
    }
  }
  StagePlacement placement;
  for (const std::set<int>& own : users) {
    if (ranks > 1) {
      placement.push_back(own.empty() ? std::vector{0} : std::vector(own.begin(), own.end()));
    }
  }
  return placement;
}

}  // namespace muster::detail

#include "runtime/pipeline/prepared_pipeline.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/randint.h>

#include <bit>

#include "base/fail.h"
#include "core/layout/operand_check.h"
#include "core/layout/sliced_tensor.h"
#include "core/mixed_seed.h"
#include "core/text.h"
#include "core/torch/default_generators.h"
#include "runtime/pipeline/placement.h"
#include "runtime/pipeline/sequential_loss.h"

namespace muster {
namespace detail {
namespace {

std::int64_t rows_of(const TensorMap& batch) {
  std::optional<std::int64_t> rows;
  for (const auto& [name, tensor] : batch) {
    if (!tensor.defined()) fail("'{}' of a pipeline's batch is undefined; leave it out", name);
    if (tensor.dim() == 0 || rows.value_or(tensor.size(0)) == tensor.size(0)) {
      if (tensor.dim() > 0) rows = tensor.size(0);
      continue;
    }
    fail("'{}' has the shape {}, but other tensors of the pipeline's batch have {} rows", name,
         core::shape_text(tensor.sizes()), *rows);
  }
  if (rows.value_or(0) == 0) fail("a pipeline was given a batch with no rows");
  return *rows;
}

}  // namespace

PreparedPipeline::PreparedPipeline(const std::shared_ptr<Training>& training, ModuleRef model,
                                   Layers layers, const PrepareOptions& options,
                                   PipelineOptions pipeline)
    : training_(training),
      layers_(std::move(layers)),
      options_(completed(std::move(pipeline), training->models().job(), model, layers_)) {
  PreparedModels& models = training->models();
  const Job& job = models.job();
  stages_ = {&layers_, choose_cuts(layers_, options_, job), &job.along(core::kPipelineAxis),
             &job.along(core::kContextAxis)};
  const int rank = stages_.ranks->rank();
  core::require_same(*job.world, "the pipeline",
                     {fmt::format("stages from {}", stages()),
                      fmt::format("{} micro-batches", *options_.microbatches),
                      fmt::format("schedule {}", static_cast<int>(options_.schedule.value()))});
  timetable_for(*options_.microbatches, /*trains=*/true);

  models.adopt_ties(model.get());
  const core::NamedTensors tensors(model);
  if (std::ranges::any_of(tensors.parameters, std::bind_front(&PreparedModels::knows, &models))) {
    fail("the model is prepared already; call prepare_pipeline() in place of prepare()");
  }
  const StagePlacement placement =
      place_tensors(tensors, layers_, stages_.cuts, stages_.ranks->size());
  training->add_model(model, options, placement);
  for (const core::ModelTensor& entry : tensors.tensors) {
    if (!entry.is_parameter && !placement.empty() && placement[entry.index] != std::vector{rank} &&
        !entry.tensor.is_inference()) {
      others_buffers_[entry.name()] = entry.tensor;
    }
    if (!placement.empty() && std::ranges::count(placement[entry.index], rank) == 0) continue;
    stages_.own.insert(entry.tensor.unsafeGetTensorImpl());
    for (const at::Tensor& twin : entry.twins) stages_.own.insert(twin.unsafeGetTensorImpl());
  }
  if (!tensors.parameters.empty()) witness_ = tensors.parameters.front();
}

std::shared_ptr<Training> PreparedPipeline::training() const {
  std::shared_ptr<Training> training = training_.lock();
  if (training && (!witness_.defined() || training->models().knows(witness_))) return training;
  fail(
      "the pipeline's Accelerator was destroyed, or free_memory() was called; keep it for as long "
      "as the pipeline is used");
}

std::vector<std::string> PreparedPipeline::stages() const {
  std::vector<std::string> names;
  for (const std::size_t first : std::span(stages_.cuts).first(stages_.count())) {
    names.push_back(layers_.list[first].name);
  }
  return names;
}

PreparedPipeline::Parts PreparedPipeline::cut(const TensorMap& batch) const {
  const std::int64_t rows = rows_of(batch);
  std::int64_t count = std::min<std::int64_t>(options_.microbatches.value(), rows);
  if (layers_.fixed_rows) count = std::max<std::int64_t>(rows / *layers_.fixed_rows, 1);
  // The replicas cannot agree on a number there.
  if (training()->models().requests().is_open()) count = 1;
  Parts parts;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t first = rows * i / count;
    const std::int64_t own = parts.rows.emplace_back((rows * (i + 1) / count) - first);
    TensorMap inputs = batch;
    for (auto& [name, tensor] : inputs) {
      // With a count of writes of its own, so that a layer may change one while a graph has
      // another.
      if (tensor.dim() > 0 && count > 1) tensor = tensor.narrow(0, first, own).variable_data();
    }
    if (layers_.collate) inputs = layers_.collate(std::move(inputs));
    const double weight = layers_.weigh ? layers_.weigh(inputs) : static_cast<double>(own);
    if (!std::isfinite(weight) || weight < 0) {
      fail("a micro-batch has the weight {}; it must be a number of 0 or more", weight);
    }
    parts.microbatches.push_back({std::move(inputs), weight});
    parts.weight += weight;
  }
  for (pp::Microbatch& part : parts.microbatches) {
    if (part.factor > 0) part.factor = layers_.loss_is_sum ? 1 : part.factor / parts.weight;
  }
  return parts;
}

double PreparedPipeline::weight(const TensorMap& batch) const { return cut(batch).weight; }

void PreparedPipeline::agree_on(const TensorMap& batch, Parts& parts, bool is_cut) {
  const std::shared_ptr<Training> owner = training();
  // Ever more seldom, so that it costs a long run nothing.
  if (stages_.ranks->size() > 1 && std::has_single_bit(++calls_)) {
    for (const auto& [name, tensor] : batch) {
      if (core::is_alike(core::unsliced(tensor.detach(), "comparing batches"), *stages_.ranks)) {
        continue;
      }
      fail(
          "the stages of a pipeline were given different values of '{}'. They must read the same "
          "rows: take batches from a prepared loader, or divide them by "
          "data_parallel_group().rank()",
          name);
    }
  }
  core::ProcessGroup& replicas = owner->models().data_parallel();
  if (!is_cut || replicas.size() == 1 || owner->models().requests().is_open()) return;
  const at::Tensor most = at::scalar_tensor(std::ssize(parts.microbatches), at::kLong);
  replicas.run(core::all_reduce("counting micro-batches", most, Reduction::kMax).between_hosts());
  while (std::ssize(parts.microbatches) < most.item<std::int64_t>()) {
    TensorMap filler = parts.microbatches.front().inputs;
    for (auto& [name, tensor] : filler) tensor = tensor.clone();
    parts.microbatches.push_back({std::move(filler), 0});
  }
}

const pp::Timetable& PreparedPipeline::timetable_for(int microbatches, bool trains) {
  const std::pair key(microbatches, trains);
  if (const auto known = timetables_.find(key); known != timetables_.end()) return known->second;
  const int ranks = stages_.ranks->size();
  Schedule schedule =
      trains ? options_.make_schedule(ranks, stages_.count(), microbatches)
             : make_schedule(ScheduleKind::k1F1B, ranks, stages_.count(), microbatches);
  if (std::ssize(schedule) != ranks) {
    fail("the schedule is for {} ranks, but the pipeline has {}", schedule.size(), ranks);
  }
  for (std::vector<ScheduleAction>& actions : schedule) {
    std::erase_if(actions, [&](const ScheduleAction& action) {
      return !trains && action.kind != ScheduleAction::Kind::kForward;
    });
  }
  return timetables_[key] = pp::make_timetable(schedule, stages_.count(), microbatches,
                                               stages_.ranks->rank(), trains);
}

std::vector<TensorMap> PreparedPipeline::run(const std::vector<pp::Microbatch>& microbatches,
                                             const core::AutocastState& autocast) {
  // Stages must not drop out alike, and yet their streams must stay alike for the program's use.
  std::optional<std::uint64_t> seed;
  if (stages_.ranks->size() > 1) seed = at::randint(INT64_MAX, {}, at::kLong).item<std::int64_t>();
  const auto around_forward = [&](const ScheduleAction& action, const std::function<void()>& body) {
    const core::AutocastScope as_outside(stages_.ranks->device().type(), autocast);
    core::Generators own(
        core::mixed_seed({seed.value_or(0), static_cast<std::uint64_t>(action.stage),
                          static_cast<std::uint64_t>(action.microbatch)}));
    std::optional<core::GeneratorScope> own_draws;
    if (seed) own_draws.emplace(own);
    std::vector<std::int64_t> writes;
    for (const auto& [name, buffer] : others_buffers_) writes.push_back(buffer._version());
    body();
    for (auto before = writes.begin(); const auto& [name, buffer] : others_buffers_) {
      if (buffer._version() == *before++) continue;
      fail(
          "stage {} changes the buffer '{}', which is not its own alone; list it in the tensors of "
          "the layers that use it, and cut the pipeline so that they are in one stage",
          action.stage, name);
    }
  };
  fsdp::Requests& requests = training()->models().requests();
  return pp::run_stages(
      stages_, timetable_for(static_cast<int>(microbatches.size()), c10::GradMode::is_enabled()),
      microbatches, {around_forward, [&] { requests.pause(); }});
}

TensorMap PreparedPipeline::join(const Parts& parts, const std::vector<TensorMap>& results) const {
  const c10::NoGradGuard no_grad;
  TensorMap joined = results.front();
  for (auto& [name, tensor] : joined) {
    if (parts.rows.size() <= 1) break;
    std::vector<at::Tensor> pieces;
    at::Tensor sum;
    for (std::size_t i = 0; i < parts.rows.size(); ++i) {
      const at::Tensor& piece = pieces.emplace_back(results[i].at(name));
      const double factor = parts.microbatches[i].factor;
      if (piece.dim() > 0 && piece.size(0) != parts.rows[i]) {
        fail(
            "the layers leave '{}' with the shape {} for {} rows, so micro-batches cannot be "
            "joined; "
            "erase it, or run the batch as one",
            name, core::shape_text(piece.sizes()), parts.rows[i]);
      }
      if (piece.dim() == 0 && at::isIntegralType(piece.scalar_type(), /*includeBool=*/false)) {
        sum = sum.defined() ? sum.add(piece) : piece;
        continue;
      }
      // The loss of a micro-batch that has no labels is no number.
      if (piece.dim() > 0 || (factor == 0 && parts.weight > 0)) continue;
      const at::Tensor term =
          piece.to(at::promoteTypes(piece.scalar_type(), at::kFloat)).mul(factor);
      sum = sum.defined() ? sum.add(term) : term;
    }
    tensor = sum.defined() ? sum : at::cat(pieces);
  }
  return pp::share_results(stages_, joined);
}

at::Tensor PreparedPipeline::step(const TensorMap& batch, double factor) {
  const std::shared_ptr<Training> owner = training();
  if (!c10::GradMode::is_enabled() || owner->models().requests().is_open()) {
    fail("step() trains, so it needs gradients on, and cannot be in run_uneven(); call forward()");
  }
  Parts parts = cut(batch);
  agree_on(batch, parts, /*is_cut=*/true);
  auto* sequential = layers_.list.back().run.target<SequentialLoss>();
  if (sequential != nullptr) sequential->takes_samples = std::has_single_bit(++steps_);
  const auto autocast = core::AutocastState::of_this_thread(stages_.ranks->device().type());
  at::Tensor loss;
  const auto weight = layers_.loss_is_sum ? std::nullopt : std::optional(parts.weight);
  owner->backward_in_parts(weight, [&](double of_pass) {
    std::vector<pp::Microbatch> microbatches = parts.microbatches;
    for (pp::Microbatch& part : microbatches) part.factor *= factor * of_pass;
    loss = join(parts, run(microbatches, autocast)).at("loss");
  });
  if (sequential != nullptr) sequential->require_divisible(layers_);
  return loss;
}

TensorMap PreparedPipeline::forward(const TensorMap& batch, bool is_one_microbatch) {
  const c10::NoGradGuard no_grad;
  Parts parts = is_one_microbatch ? Parts{.microbatches = {{batch, 1}}} : cut(batch);
  agree_on(batch, parts, !is_one_microbatch);
  return join(parts, run(parts.microbatches,
                         core::AutocastState::of_this_thread(stages_.ranks->device().type())));
}

}  // namespace detail

at::Tensor Pipeline::step(const TensorMap& batch, double factor) const {
  return prepared_->step(batch, factor);
}

TensorMap Pipeline::forward(const TensorMap& batch, bool is_one_microbatch) const {
  return prepared_->forward(batch, is_one_microbatch);
}

double Pipeline::weight(const TensorMap& batch) const { return prepared_->weight(batch); }

std::vector<std::string> Pipeline::stages() const { return prepared_->stages(); }

}  // namespace muster

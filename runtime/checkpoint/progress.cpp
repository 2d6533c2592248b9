#include "runtime/checkpoint/progress.h"

#include <ATen/Context.h>

#include "base/fail.h"
#include "core/text.h"
#include "core/torch/scheduler_fields.h"
#include "runtime/ranks/random_streams.h"

namespace muster::state {
namespace {

using nlohmann::json;

template <typename Visit>
void visit_scheduler(detail::SchedulerRecord& record, const Visit& visit) {
  if (record.plateau != nullptr) {
    const core::PlateauFields fields = core::fields_of(*record.plateau);
    // By its bits, because it starts as an infinity, which JSON lacks.
    auto best = std::bit_cast<std::uint32_t>(fields.best);
    visit("best_float32_bits", best);
    fields.best = std::bit_cast<float>(best);
    visit("bad_epochs", fields.bad_epochs);
    visit("cooldown_left", fields.cooldown_left);
    visit("epoch", fields.epoch);
  } else {
    visit("step_count", core::step_count_of(*record.scheduler));
    visit("optimizer_steps", record.steps_seen);
  }
}

const char* kind_of(const detail::SchedulerRecord& record) {
  return record.plateau != nullptr ? "plateau" : "steps";
}

void restore_schedulers(detail::Training& training, LoadPlan& load_plan) {
  const auto records = training.schedulers();
  const json* saved = list_of(load_plan, "schedulers", records.size());
  for (std::size_t i = 0; saved != nullptr && i < records.size(); ++i) {
    const json& one = saved->at(i);
    if (one.at("kind") != kind_of(*records[i])) {
      load_plan.object(fmt::format("its scheduler {} is of another kind", i));
      continue;
    }
    // On copies first, to find a fault while nothing has changed.
    visit_scheduler(*records[i],
                    [&](const char* name, auto field) { read_field(one, name, field); });
    load_plan.afterwards([&one, record = records[i]] {
      visit_scheduler(*record,
                      [&](const char* name, auto& field) { read_field(one, name, field); });
    });
  }
}

/// By name.
std::map<std::string, at::Generator> generators_of(c10::Device device) {
  std::map<std::string, at::Generator> generators;
  for (const c10::Device place : {c10::Device(c10::kCPU), device}) {
    generators.emplace(c10::DeviceTypeName(place.type(), /*lower_case=*/true),
                       at::globalContext().defaultGenerator(place));
  }
  return generators;
}

std::string random_name(int rank, const std::string& device) {
  return fmt::format("random/{}/{}", rank, device);
}

/// Ranks that have the same seed at present keep drawing the same numbers, and others do not.
void reseed(const std::map<std::string, at::Generator>& generators, std::uint64_t step) {
  const std::array<std::uint64_t, 2> words = {generators.at("cpu").current_seed(), step};
  const std::uint64_t seed = std::stoull(checksum_of(std::as_bytes(std::span(words))), nullptr, 16);
  for (auto [name, generator] : generators) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

void set_random_state(at::Generator generator, const at::Tensor& bytes) try {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(bytes);
} catch (const c10::Error& error) {
  fail("cannot use the checkpoint's random state: {}", core::plain_message(error));
}

void restore_random(const core::ProcessGroup& process_group, LoadPlan& load_plan) {
  const Manifest& manifest = load_plan.manifest();
  const auto generators = generators_of(process_group.device());
  const auto is_saved = [&](const auto& entry) {
    return manifest.part(kRanksPart).contains(random_name(0, entry.first));
  };
  if (!load_plan.has_same_ranks() || !std::ranges::all_of(generators, is_saved)) {
    const std::string other =
        load_plan.has_same_ranks() ? "another kind of device" : load_plan.describe_other_ranks();
    load_plan.afterwards([&, generators, other] {
      reseed(generators, manifest.step);
      if (process_group.rank() != 0) return;
      core::warn(
          fmt::format("the checkpoint is from {}, so the random generators were reseeded", other));
    });
    return;
  }
  for (int owner = 0; owner < process_group.size(); ++owner) {
    for (const auto& [device, generator] : generators) {
      const at::Tensor bytes =
          load_plan.fetch(random_name(owner, device), [owner](int rank) { return rank == owner; });
      if (!bytes.defined()) continue;
      load_plan.check([bytes, own = generator] { set_random_state(own.clone(), bytes); });
      load_plan.afterwards([bytes, own = generator] { set_random_state(own, bytes); });
    }
  }
  at::Tensor stream;
  for (int owner = 0; owner < process_group.size(); ++owner) {
    const std::string name = random_name(owner, "stream");
    if (!manifest.part(kRanksPart).contains(name)) continue;
    const at::Tensor bytes = load_plan.fetch(name, [owner](int rank) { return rank == owner; });
    if (bytes.defined()) stream = bytes;
  }
  load_plan.afterwards([stream, &readers = load_plan.job().data_parallel()] {
    detail::random_streams::set_state(readers, stream);
  });
}

}  // namespace

const json* list_of(LoadPlan& load_plan, const std::string& name, std::size_t count) {
  const json& list = load_plan.manifest().state.at(name);
  if (list.size() == count) return &list;
  load_plan.object(fmt::format("its number of {} is {}, and here {}", name, list.size(), count));
  return nullptr;
}

void capture_progress(detail::Training& training, json& state, Part& own) {
  state["schedulers"] = json::array();
  for (const auto& record : training.schedulers()) {
    json& saved = state["schedulers"].emplace_back(json{{"kind", kind_of(*record)}});
    visit_scheduler(*record, [&](const char* name, const auto& field) { saved[name] = field; });
  }
  if (const detail::LossScaler* scaler = training.scaler()) {
    state["loss_scale"] = {{"scale", scaler->scale()}, {"good_steps", scaler->good_steps()}};
  }
  const core::ProcessGroup& process_group = training.models().process_group();
  if (const auto step = training.models().job().logged_step) state["logged_step"] = *step;
  const Settings& mesh = training.settings();
  for (const auto& [name, size] :
       {std::pair("pp_size", mesh.pp_size), {"cp_size", mesh.cp_size}, {"tp_size", mesh.tp_size}}) {
    if (size > 1) state[name] = size;
  }
  for (auto [device, generator] : generators_of(process_group.device())) {
    const std::scoped_lock lock(generator.mutex());
    add_whole(own, random_name(process_group.rank(), device), generator.get_state());
  }
  add_whole(own, random_name(process_group.rank(), "stream"),
            detail::random_streams::state(training.models().data_parallel()));
}

void restore_progress(detail::Training& training, LoadPlan& load_plan) {
  restore_schedulers(training, load_plan);
  const json& state = load_plan.manifest().state;
  if (const auto saved = state.find("loss_scale");
      saved != state.end() && training.scaler() != nullptr) {
    load_plan.afterwards(
        [scaler = training.scaler(), scale = saved->at("scale").get<double>(),
         steps = value_as<int>(saved->at("good_steps"))] { scaler->resume(scale, steps); });
  }
  std::optional<std::int64_t> logged_step;
  if (state.contains("logged_step")) read_field(state, "logged_step", logged_step.emplace());
  load_plan.afterwards([&job = detail::Job::of(training.models().process_group()), logged_step] {
    job.logged_step = logged_step;
    job.has_gone_back = job.has_loaded_state = true;
  });
  restore_random(training.models().process_group(), load_plan);
}

}  // namespace muster::state

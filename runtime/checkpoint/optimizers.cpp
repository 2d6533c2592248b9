#include "runtime/checkpoint/optimizers.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/Type.h>
#include <fmt/format.h>

#include <ranges>

#include <numeric>
#include "base/fail.h"
#include "core/text.h"
#include "runtime/checkpoint/archives.h"
#include "runtime/optim/optimizer_fields.h"
#include "runtime/optim/own_call.h"

namespace muster::state {
namespace {

namespace optim = torch::optim;
using nlohmann::json;

/// A parameter of an optimizer.
struct Stepped {
  /// Its model's part, a slash, and its name there.
  std::string name;
  at::Tensor parameter;
  /// What the optimizer holds: the parameter, whose values may be elsewhere, or its shard.
  at::Tensor trained;
  /// Null if the state is whole.
  const core::Shard* shard;
};

/// By group.
std::vector<std::vector<Stepped>> parameters_of(const detail::PreparedModels& models,
                                                const optim::Optimizer& optimizer) {
  std::unordered_map<const void*, Stepped> known;
  for (std::size_t index = 0; index < models.catalogue().size(); ++index) {
    for (const auto& [name, parameter] : models.catalogue()[index].parameters) {
      const at::Tensor trained = models.trained_tensor(parameter);
      known.emplace(trained.unsafeGetTensorImpl(),
                    Stepped{part_name("model", index) + "/" + name, parameter, trained,
                            models.shard_of(parameter)});
    }
  }
  std::vector<std::vector<Stepped>> groups;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    groups.emplace_back();
    for (const at::Tensor& tensor : group.params()) {
      // A tied weight may be listed again in a group that has not been stepped yet.
      auto entry = known.extract(models.trained_tensor(tensor).unsafeGetTensorImpl());
      if (!entry) continue;
      Stepped& stepped = groups.back().emplace_back(std::move(entry.mapped()));
      if (stepped.trained.is_same(tensor)) continue;
      stepped.trained = tensor;
      stepped.shard = nullptr;
    }
  }
  return groups;
}

/// Empty unless its options are of one of LibTorch's kinds.
std::string_view kind_of_options(optim::Optimizer& optimizer) {
  return detail::visit_options(optimizer.defaults(),
                               [](const char* /*name*/, const auto& /*field*/) {});
}

/// Whether its state is what a stock optimizer of that kind would have.
bool has_stock_state(optim::Optimizer& optimizer, const std::vector<std::vector<Stepped>>& groups,
                     std::string_view kind) {
  if (kind.empty() || detail::is_stock(typeid(optimizer))) return !kind.empty();
  const auto stock = detail::make_state(kind);
  const optim::OptimizerParamState& expected = *stock;
  for (const Stepped& stepped : groups | std::views::join) {
    const auto found = optimizer.state().find(stepped.trained.unsafeGetTensorImpl());
    if (found == optimizer.state().end()) continue;
    optim::OptimizerParamState& state = *found->second;
    if (typeid(state) != typeid(expected)) return false;
    const auto fields = detail::fields_of(state).value_or(detail::StateFields());
    for (const auto& [field, tensor] : fields.tensors) {
      if (tensor->defined() && (tensor->sizes() != stepped.trained.sizes() ||
                                tensor->dtype() != stepped.trained.dtype())) {
        return false;
      }
    }
  }
  return true;
}

/// How an archive's tensors are sharded, and over how many ranks.
std::pair<std::string, int> layout_of(const std::vector<std::vector<Stepped>>& groups) {
  std::string text;
  int ranks = 1;
  for (const auto& group : groups) {
    for (const Stepped& stepped : group) {
      if (stepped.shard == nullptr || stepped.shard->layout.parts() == 1) {
        text += stepped.name + core::shape_text(stepped.trained.sizes());
        continue;
      }
      const core::Layout& layout = stepped.shard->layout;
      ranks = std::lcm(ranks, layout.parts());
      text += fmt::format("{} {} {} {}", stepped.name, layout.parts(), layout.runs.front().first,
                          layout.runs.front().per_rank);
    }
  }
  return {checksum_of(std::as_bytes(std::span(text))), ranks};
}

/// Whether it is the layout of these parameters in one archive: whole, or each as one flat shard.
bool is_undivided_layout(const json& layout, const std::vector<std::vector<Stepped>>& groups) {
  std::string whole;
  std::string flat;
  for (const Stepped& stepped : groups | std::views::join) {
    whole += stepped.name + core::shape_text(stepped.parameter.sizes());
    flat += stepped.name + core::shape_text({stepped.parameter.numel()});
  }
  return layout == checksum_of(std::as_bytes(std::span(whole))) ||
         layout == checksum_of(std::as_bytes(std::span(flat)));
}

std::vector<std::vector<HeldPart>> parts_held(const std::vector<std::vector<Stepped>>& groups) {
  std::vector<std::vector<HeldPart>> held(groups.size());
  for (std::size_t i = 0; i < groups.size(); ++i) {
    for (const Stepped& stepped : groups[i]) {
      HeldPart& part = held[i].emplace_back(HeldPart{stepped.parameter.sizes().vec()});
      if (stepped.shard == nullptr) continue;
      const core::Range range = stepped.shard->span();
      part.shard.emplace(range.first, range.count);
    }
  }
  return held;
}

/// Of each group. Null for options that have no rate.
json rates_of(const optim::Optimizer& optimizer) {
  json rates = json::array();
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    try {
      rates.push_back(group.options().get_lr());
    } catch (const c10::Error&) {
      rates.push_back(nullptr);
    }
  }
  return rates;
}

/// Collective. Returns what tells whether the archive fits.
json capture_archive(core::ProcessGroup& process_group, const optim::Optimizer& optimizer,
                     const std::vector<std::vector<Stepped>>& groups, const std::string& name,
                     Part& own) {
  const auto layout = layout_of(groups);
  const int rank = process_group.rank();
  core::SharedFailure failure(process_group, "saving an optimizer");
  failure.attempt([&] {
    if (rank >= layout.second) return;
    add_whole(own, fmt::format("{}/{}", name, rank), archive_of(optimizer));
  });
  failure.raise_if_any();
  return {{"layout", layout.first}, {"rates", rates_of(optimizer)}};
}

/// Those that this rank is to load: its own, or all if they are to be joined.
std::vector<at::Tensor> fetch_archives(const std::string& name, int ranks, bool joins,
                                       LoadPlan& load_plan) {
  const SavedPart& saved = load_plan.manifest().part(kRanksPart);
  std::vector<at::Tensor> archives;
  for (int part = 0;
       joins ? part == 0 || saved.contains(fmt::format("{}/{}", name, part)) : part < ranks;
       ++part) {
    const at::Tensor bytes = load_plan.fetch(
        fmt::format("{}/{}", name, part), [=](int rank) { return joins || rank % ranks == part; });
    if (bytes.defined()) archives.push_back(bytes);
  }
  return archives;
}

void restore_archive(optim::Optimizer& optimizer, const std::vector<std::vector<Stepped>>& groups,
                     const std::string& name, const json& saved, LoadPlan& load_plan) {
  const auto [layout, ranks] = layout_of(groups);
  const bool fits = saved.at("layout") == layout;
  // The flat vectors of L-BFGS span all parameters, in an order that depends on the sharding.
  const bool joins = !fits && dynamic_cast<optim::LBFGS*>(&optimizer) == nullptr &&
                     (load_plan.manifest().part(kRanksPart).contains(name + "/1") ||
                      is_undivided_layout(saved.at("layout"), groups));
  if ((!fits && !joins) || saved.at("rates").size() != groups.size()) {
    load_plan.object(fmt::format(
        "its {} is in an archive that fits only other parameters, or the strategy and rank count "
        "that it was saved under",
        name));
    return;
  }
  const auto archive = std::make_shared<torch::serialize::InputArchive>();
  load_plan.check([&optimizer, archive, joins, held = parts_held(groups),
                   bytes = fetch_archives(name, ranks, joins, load_plan)] {
    *archive =
        joins ? reshard_archives(bytes, optimizer, held) : open_archive(bytes.front(), optimizer);
  });
  load_plan.afterwards([&optimizer, archive] {
    const detail::OwnCall own_call;
    optimizer.load(*archive);
  });
  // A scheduler may have changed them, and need not be known to `save`.
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const json& rate = saved.at("rates").at(i);
    if (rate.is_null()) continue;
    load_plan.afterwards([&optimizer, i, lr = rate.get<double>()] {
      optimizer.param_groups().at(i).options().set_lr(lr);
    });
  }
}

/// With no operator on the tensor, which would gather it if it is sharded.
at::Tensor blank_like(const at::Tensor& tensor) {
  return at::empty_strided(
      tensor.sizes(), at::infer_dense_strides(tensor.sizes(), tensor.strides()), tensor.options());
}

void restore_group(optim::OptimizerParamGroup& group, const std::vector<Stepped>& parameters,
                   const std::string& label, const json& saved, LoadPlan& load_plan) {
  std::set<std::string> here;
  for (const Stepped& stepped : parameters) here.insert(stepped.name);
  std::vector<std::string> different;
  std::ranges::set_symmetric_difference(here, saved.at("parameters").get<std::set<std::string>>(),
                                        std::back_inserter(different));
  if (!different.empty()) {
    load_plan.object(fmt::format(
        "'{}' is in {} {}", different.front(), label,
        here.contains(different.front()) ? "here, but not there" : "there, but not here"));
  }
  // On a copy first, to find a fault while nothing has changed.
  detail::visit_options(*group.options().clone(), [&](const char* name, auto& field) {
    read_field(saved.at("options"), name, field);
  });
  load_plan.afterwards([&group, values = saved.at("options")] {
    detail::visit_options(group.options(),
                          [&](const char* name, auto& field) { read_field(values, name, field); });
  });
}

}  // namespace

void require_savable(const optim::Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  if (detail::is_stock(type) || type == typeid(optim::LBFGS)) return;
  if (detail::has_own_serialization(optimizer)) return;
  fail(
      "{} does not override save() and load(), so a checkpoint would lack any state of its own. "
      "Write and read that in them; they may be empty if it has none, or if it is registered for "
      "checkpointing",
      c10::demangle(type.name()));
}

json capture_optimizer(const detail::PreparedModels& models, detail::OptimizerRecord& record,
                       const std::string& name, std::vector<Part>& parts, Part& own) {
  optim::Optimizer& optimizer = record.optimizer;
  require_savable(optimizer);
  const auto groups = parameters_of(models, optimizer);
  const std::string_view kind = kind_of_options(optimizer);
  json saved = {{"kind", std::string(kind)}, {"steps", record.steps}};
  if (!detail::is_stock(typeid(optimizer))) {
    const json archive = capture_archive(models.process_group(), optimizer, groups, name, own);
    if (!has_stock_state(optimizer, groups, kind)) {
      saved["kind"] = "archive";
      saved.update(archive);
      return saved;
    }
    // Its `save` may leave out what its base has, so that is saved by name too.
    saved["archive"] = archive;
  }

  Part& part = parts.emplace_back(name);
  saved["groups"] = json::array();
  saved["state"] = json::object();
  for (std::size_t index = 0; index < groups.size(); ++index) {
    json& group = saved["groups"].emplace_back(json{{"parameters", json::array()}});
    detail::visit_options(
        optimizer.param_groups()[index].options(),
        [&](const char* option, const auto& field) { group["options"][option] = field; });
    for (const Stepped& stepped : groups[index]) {
      group["parameters"].push_back(stepped.name);
      const auto state = optimizer.state().find(stepped.trained.unsafeGetTensorImpl());
      if (state == optimizer.state().end()) continue;
      const auto fields = detail::fields_of(*state->second).value_or(detail::StateFields());
      json& noted = saved["state"][stepped.name] = {{"tensors", json::array()}};
      if (fields.step != nullptr) noted["step"] = *fields.step;
      for (const auto& [field, tensor] : fields.tensors) {
        if (!tensor->defined()) continue;
        noted["tensors"].push_back(std::string(field));
        part.entries.push_back({fmt::format("{}/{}", stepped.name, field),
                                stepped.parameter.sizes().vec(), tensor->to_dense(), stepped.shard,
                                record.has_own_state});
      }
    }
  }
  return saved;
}

void restore_optimizer(const detail::PreparedModels& models, detail::StateStore& store,
                       detail::OptimizerRecord& record, const std::string& name, const json& saved,
                       LoadPlan& load_plan) {
  optim::Optimizer& optimizer = record.optimizer;
  const auto groups = parameters_of(models, optimizer);
  load_plan.afterwards([&record, steps = value_as<std::uint64_t>(saved.at("steps"))] {
    record.steps = steps;
    record.was_skipped = record.has_own_state = false;
    record.zeroing = {};
  });
  // An archive can hold code, so none is opened for an optimizer that never writes one.
  if ((saved.at("kind") == "archive" || saved.contains("archive")) &&
      detail::is_stock(typeid(optimizer))) {
    load_plan.object(fmt::format("its {} is L-BFGS or of a type of its own, and here {}", name,
                                 c10::demangle(typeid(optimizer).name())));
    return;
  }
  if (saved.at("kind") == "archive") {
    load_plan.afterwards([&optimizer] { optimizer.state().clear(); });
    restore_archive(optimizer, groups, name, saved, load_plan);
    return;
  }
  const std::string_view kind = kind_of_options(optimizer);
  if (saved.at("kind").get<std::string>() != kind || saved.at("groups").size() != groups.size()) {
    load_plan.object(fmt::format("its {} is {} with {} groups, and here {} with {}", name,
                                 saved.at("kind").get<std::string>(), saved.at("groups").size(),
                                 c10::demangle(typeid(optimizer).name()), groups.size()));
    return;
  }

  const bool is_plain = store.is_plain() || !detail::is_stock(typeid(optimizer));
  const auto states = std::make_shared<std::remove_reference_t<decltype(optimizer.state())>>();
  for (std::size_t index = 0; index < groups.size(); ++index) {
    restore_group(optimizer.param_groups()[index], groups[index],
                  fmt::format("group {} of its {}", index, name), saved.at("groups").at(index),
                  load_plan);
    for (const Stepped& stepped : groups[index]) {
      const auto noted = saved.at("state").find(stepped.name);
      if (noted == saved.at("state").end()) continue;
      const auto& state = (*states)[stepped.trained.unsafeGetTensorImpl()] =
          detail::make_state(kind);
      const auto fields = detail::fields_of(*state).value_or(detail::StateFields());
      if (fields.step != nullptr) read_field(*noted, "step", *fields.step);
      const auto present = noted->at("tensors").get<std::set<std::string>>();
      for (const auto& [field, tensor] : fields.tensors) {
        if (!present.contains(std::string(field))) continue;
        *tensor = is_plain ? blank_like(stepped.trained) : store.blank_for(stepped.trained);
        load_plan.fill(name, fmt::format("{}/{}", stepped.name, field), stepped.parameter.sizes(),
                       *tensor, stepped.shard);
      }
    }
  }
  load_plan.afterwards([&optimizer, states] { optimizer.state() = std::move(*states); });
  if (saved.contains("archive")) {
    restore_archive(optimizer, groups, name, saved.at("archive"), load_plan);
  }
}

}  // namespace muster::state

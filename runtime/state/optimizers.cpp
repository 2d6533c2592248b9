#include "runtime/state/optimizers.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/Type.h>
#include <fmt/format.h>
#include <torch/serialize/archive.h>

#include <sstream>
#include <typeindex>

#include "core/text.h"
#include "runtime/optimizer_fields.h"
#include "runtime/state/checksum.h"

namespace muster::state {
namespace {

namespace optim = torch::optim;
using nlohmann::json;

/// A parameter of an optimizer.
struct Stepped {
  /// Its model's part, a slash, and its name there.
  std::string name;
  at::Tensor parameter;
  at::Tensor trained;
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
      if (entry) groups.back().push_back(std::move(entry.mapped()));
    }
  }
  return groups;
}

/// Empty unless its options and all of its state are of LibTorch's own kinds.
std::string_view known_kind(optim::Optimizer& optimizer) {
  const auto is_known = [](const auto& entry) {
    return detail::fields_of(*entry.second).has_value();
  };
  if (!std::ranges::all_of(optimizer.state(), is_known)) return {};
  return detail::visit_options(optimizer.defaults(),
                               [](const char* /*name*/, const auto& /*field*/) {});
}

/// How an archive's tensors are sharded, and over how many ranks.
std::pair<std::string, int> layout_of(const std::vector<std::vector<Stepped>>& groups) {
  std::string text;
  int ranks = 1;
  for (const auto& group : groups) {
    for (const Stepped& stepped : group) {
      if (stepped.shard == nullptr || stepped.shard->parts == 1) {
        text += stepped.name + core::shape_text(stepped.trained.sizes());
        continue;
      }
      ranks = stepped.shard->parts;
      text += fmt::format("{} {} {} {}", stepped.name, ranks, stepped.shard->place.first,
                          stepped.shard->elements_per_rank);
    }
  }
  return {checksum_of(std::as_bytes(std::span(text))), ranks};
}

void mention_unknown_state(const optim::Optimizer& optimizer, std::string_view kind) {
  static std::set<std::type_index> mentioned = {typeid(optim::LBFGS)};
  if (detail::is_stock(typeid(optimizer)) || !mentioned.insert(typeid(optimizer)).second) return;
  core::notice(fmt::format(
      "of {}, a checkpoint has only {}; give any other state to register_for_checkpointing",
      c10::demangle(typeid(optimizer).name()),
      kind.empty() ? "the rates and what its save() writes"
                   : fmt::format("what {} has, and not what its own save() would add", kind)));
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

at::Tensor archive_of(const optim::Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  std::string bytes = std::move(stream).str();
  return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone();
}

void restore_archive(optim::Optimizer& optimizer, const std::vector<std::vector<Stepped>>& groups,
                     const std::string& name, const json& saved, Restoration& restoration) {
  const auto [layout, ranks] = layout_of(groups);
  if (saved.at("layout") != layout || saved.at("rates").size() != groups.size()) {
    restoration.object(fmt::format(
        "its {} is of a kind whose state cannot be sharded anew, and had other parameters, another "
        "strategy or another rank count",
        name));
    return;
  }
  for (int part = 0; part < ranks; ++part) {
    const at::Tensor bytes =
        restoration.fetch(fmt::format("{}/{}", name, part),
                          [part, count = ranks](int rank) { return rank % count == part; });
    if (!bytes.defined()) continue;
    const auto archive = std::make_shared<torch::serialize::InputArchive>();
    restoration.check([archive, bytes] {
      archive->load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
    });
    restoration.afterwards([&optimizer, archive] {
      optimizer.state().clear();
      optimizer.load(*archive);
    });
  }
  // A scheduler may have changed them, and need not be known to `save`.
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const json& rate = saved.at("rates").at(i);
    if (rate.is_null()) continue;
    restoration.afterwards([&optimizer, i, lr = rate.get<double>()] {
      optimizer.param_groups().at(i).options().set_lr(lr);
    });
  }
}

void restore_group(optim::OptimizerParamGroup& group, const std::vector<Stepped>& parameters,
                   const std::string& label, const json& saved, Restoration& restoration) {
  std::set<std::string> here;
  for (const Stepped& stepped : parameters) here.insert(stepped.name);
  std::vector<std::string> different;
  std::ranges::set_symmetric_difference(here, saved.at("parameters").get<std::set<std::string>>(),
                                        std::back_inserter(different));
  if (!different.empty()) {
    restoration.object(fmt::format(
        "'{}' is in {} {}", different.front(), label,
        here.contains(different.front()) ? "here, but not there" : "there, but not here"));
  }
  // On a copy first, to find a fault while nothing has changed.
  detail::visit_options(*group.options().clone(), [&](const char* name, auto& field) {
    read_field(saved.at("options"), name, field);
  });
  restoration.afterwards([&group, values = saved.at("options")] {
    detail::visit_options(group.options(),
                          [&](const char* name, auto& field) { read_field(values, name, field); });
  });
}

}  // namespace

json capture_optimizer(const detail::PreparedModels& models, detail::OptimizerRecord& record,
                       const std::string& name, std::vector<Part>& parts, Part& own) {
  optim::Optimizer& optimizer = record.optimizer;
  const int rank = models.communicator().rank();
  const auto groups = parameters_of(models, optimizer);
  const std::string_view kind = known_kind(optimizer);
  if (rank == 0) mention_unknown_state(optimizer, kind);
  json saved = {{"kind", kind.empty() ? "archive" : std::string(kind)}, {"steps", record.steps}};
  if (kind.empty()) {
    const auto [layout, ranks] = layout_of(groups);
    saved["layout"] = layout;
    saved["rates"] = rates_of(optimizer);
    if (rank < ranks) add_whole(own, fmt::format("{}/{}", name, rank), archive_of(optimizer));
    return saved;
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

void restore_optimizer(const detail::PreparedModels& models, detail::OptimizerRecord& record,
                       const std::string& name, const json& saved, Restoration& restoration) {
  optim::Optimizer& optimizer = record.optimizer;
  const auto groups = parameters_of(models, optimizer);
  restoration.afterwards([&record, steps = value_as<std::uint64_t>(saved.at("steps"))] {
    record.steps = steps;
    record.was_skipped = record.has_own_state = false;
    record.zeroing = {};
  });
  // An archive can hold code, so none is opened for an optimizer that never writes one.
  if (saved.at("kind") == "archive") {
    if (detail::is_stock(typeid(optimizer))) {
      restoration.object(fmt::format("its {} is L-BFGS or of a type of its own, and here {}", name,
                                     c10::demangle(typeid(optimizer).name())));
      return;
    }
    restore_archive(optimizer, groups, name, saved, restoration);
    return;
  }
  const std::string_view kind = known_kind(optimizer);
  if (saved.at("kind").get<std::string>() != kind || saved.at("groups").size() != groups.size()) {
    restoration.object(fmt::format("its {} is {} with {} groups, and here {} with {}", name,
                                   saved.at("kind").get<std::string>(), saved.at("groups").size(),
                                   c10::demangle(typeid(optimizer).name()), groups.size()));
    return;
  }

  const auto states = std::make_shared<std::remove_reference_t<decltype(optimizer.state())>>();
  for (std::size_t index = 0; index < groups.size(); ++index) {
    restore_group(optimizer.param_groups()[index], groups[index],
                  fmt::format("group {} of its {}", index, name), saved.at("groups").at(index),
                  restoration);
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
        *tensor = at::empty_like(stepped.trained);
        restoration.fill(name, fmt::format("{}/{}", stepped.name, field), stepped.parameter.sizes(),
                         *tensor, stepped.shard);
      }
    }
  }
  restoration.afterwards([&optimizer, states] { optimizer.state() = std::move(*states); });
}

}  // namespace muster::state

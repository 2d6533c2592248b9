#include "runtime/checkpoint/adapters.h"

#include "core/model/adapted_layers.h"
#include "core/tensor/operator_call.h"

namespace muster::state {
namespace {

/// Collective. Those that the model has still.
detail::BaseChecksums unchanged_of(const detail::BaseChecksums& base,
                                   const detail::PreparedModels& models,
                                   const detail::PreparedModels::Listing& model) {
  std::vector<std::string> names;
  names.reserve(base.size());
  for (const auto& [name, checksum] : base) names.push_back(name);
  const core::NoInterception own_operators;
  detail::BaseChecksums now = models.checksums_of(model, names);
  std::erase_if(now, [&](const auto& entry) { return base.at(entry.first) != entry.second; });
  return now;
}

}  // namespace

detail::BaseChecksums capture_adapters(const detail::PreparedModels& models,
                                       const detail::PreparedModels::Listing& model,
                                       nlohmann::json& saved) {
  const std::vector<core::AdaptedLayer> layers = core::adapted_layers(model.named_tensors);
  if (layers.empty() && model.base.empty()) return {};
  detail::BaseChecksums base = unchanged_of(model.base, models, model);
  if (!layers.empty()) saved["lora"] = core::peft_config(layers);
  saved["base"] = base;
  return base;
}

detail::BaseChecksums check_adapters(const detail::PreparedModels& models,
                                     const detail::PreparedModels::Listing& model,
                                     const nlohmann::json& saved, LoadPlan& load_plan) {
  if (!saved.contains("base")) return {};
  auto base = saved.at("base").get<detail::BaseChecksums>();
  const detail::BaseChecksums same = unchanged_of(base, models, model);
  const auto other =
      std::ranges::find_if(base, [&](const auto& entry) { return !same.contains(entry.first); });
  if (other != base.end()) {
    load_plan.object(fmt::format(
        "it was trained on a base model with other weights or another quantisation, as in '{}'",
        other->first));
  }
  const std::vector<core::AdaptedLayer> layers = core::adapted_layers(model.named_tensors);
  if (layers.empty() || !saved.contains("lora")) return base;
  const nlohmann::json own = core::peft_config(layers);
  for (const char* key : {"lora_alpha", "alpha_pattern"}) {
    if (saved.at("lora").at(key) == own.at(key)) continue;
    load_plan.object(fmt::format("its {} is {:.100}, and here {:.100}", key,
                                 saved.at("lora").at(key).dump(), own.at(key).dump()));
  }
  return base;
}

}  // namespace muster::state

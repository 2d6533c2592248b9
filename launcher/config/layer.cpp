#include "launcher/config/layer.h"

#include <fmt/format.h>
#include "base/text.h"

namespace muster::configuration {

std::string Origin::describe() const {
  return file.empty() ? name : fmt::format("{:.100} ({}, line {})", name, file, line);
}

Layer environment_layer() {
  Layer layer;
  for (const Setting& setting : setting_table()) {
    if (const auto text = environment_variable(setting.variable())) {
      layer[setting.name] = {*text, {Level::kEnvironment, setting.variable()}};
    }
  }
  return layer;
}

Layer laid_over(Layer upper, Layer lower) {
  upper.merge(lower);
  return upper;
}

Settings settings_of(const Layer& layer) {
  Settings settings;
  for (const auto& [name, given] : layer) {
    setting_named(name).assign(settings, given.text, given.origin.describe());
  }
  return settings;
}

Settings settings_of(const Layer& layer, const std::vector<std::string>& names) {
  Layer part;
  for (const std::string& name : names) {
    if (const auto given = layer.find(name); given != layer.end()) part.insert(*given);
  }
  return settings_of(part);
}

}  // namespace muster::configuration

#pragma once

#include <nlohmann/json.hpp>

#include "launcher/cli/request.h"
#include "launcher/config/layer.h"
#include "launcher/hardware.h"

// `muster plan`. muster-train has the model and its step, so that is asked for the plans.
namespace muster::cli {

/// `given` is what a launch would take from flags, variables and its file. The file's values for
/// `kPlannedSettings` are chosen anew. The answer is what `muster plan --json` prints.
nlohmann::ordered_json find_plans(const Request& request, const configuration::Layer& given,
                                  const launcher::Hardware& hardware);
/// That, for people.
std::string describe_plans(const Request& request, const nlohmann::ordered_json& found);

void show_plans(const Request& request);

}  // namespace muster::cli

#pragma once

#include "launcher/cli/request.h"
#include "launcher/config/resolve.h"

// `muster config` and the commands under it.
namespace muster::cli {

/// How many ranks a launch would start here.
int planned_ranks(const Settings& settings);

/// From the request's flags, the environment and the config file, with notices on standard error.
configuration::Resolution resolve_request(const Request& request,
                                          const std::optional<std::filesystem::path>& file);

void config_by_wizard(const Request& request);
void config_by_default(const Request& request);
void config_by_import(const Request& request);
void show_config(const Request& request);

}  // namespace muster::cli

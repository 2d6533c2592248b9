#pragma once

#include <string>

#include "base/secret.h"

// Where a process finds its job's secret.
namespace muster {

/// Through this a launcher hands its own children a secret that serves for one job alone.
inline constexpr const char* kJobSecretVariable = "MUSTER_JOB_SECRET";

/// The secret in `file`. If that is empty, the user's own, which is made on first use: beside their
/// config file, or for a job on one machine, in the temporary folder if they have no such place.
Secret load_secret(const std::string& file, bool is_one_machine);

/// For a rank or an agent: what its launcher gave it, or else that of `MUSTER_SECRET_FILE`, or else
/// the user's own.
Secret secret_from_environment(bool is_one_machine);

}  // namespace muster

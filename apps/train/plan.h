#pragma once

#include "apps/train/task.h"

namespace muster::train {

/// Answers the request of `muster plan`. launcher/cli/planning.cpp has the keys of both.
nlohmann::json answer_plan_request(Task& task, const Arguments& arguments);

}  // namespace muster::train

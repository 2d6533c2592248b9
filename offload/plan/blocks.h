#pragma once

#include "offload/plan/survey.h"

namespace muster::offload {

/// Without namespaces and `Impl`. Throws if the model lacks one.
ClassNames named_classes(const core::ModuleTree& tree, const std::vector<std::string>& names);

/// The classes whose modules stay in one place: those that `options` names, which the model must
/// have, or else those of its repeated blocks.
ClassNames whole_classes(const Survey& survey, const PlanOptions& options);

/// The same, for measuring a finished map: none of the model's blocks, if the map splits one or the
/// budgets have no room for one.
ClassNames classes_under(const Survey& survey, const DeviceMap& map, const PlanOptions& options,
                         const MaxMemory& budgets);

}  // namespace muster::offload

#pragma once

#include <set>
#include <string>

#include "core/model/module_tree.h"

namespace muster::core {

using ClassNames = std::set<std::string>;

/// Whether a part of that size is a stage of the model, such as its encoder, and too large to be
/// treated as one block.
inline bool is_stage_sized(std::uint64_t part, std::uint64_t model) { return part > model / 4; }

/// The classes of the model's repeated blocks: those with children, of which a module has two or
/// more. Containers are none, and nor are stages with repeated blocks of their own.
ClassNames repeated_blocks(const ModuleTree& model);

}  // namespace muster::core

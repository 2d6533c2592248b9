#pragma once

#include "parallel/rules/rules.h"

// The rules that only tensor parallelism has.
namespace muster::tp {

void install_rules();

/// For fused attention kernels, forward and backward.
bool attention_rule(core::OperatorCall& call);

}  // namespace muster::tp

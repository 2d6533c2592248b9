#pragma once

#include <muster/module_ref.h>

#include <functional>

// Switching a model of either kind, so that a module which its author has frozen stays so.
namespace muster::core {

/// Returns whether it was evaluating. In a model that trains already, each module keeps its mode.
bool start_training(ModuleRef model);
/// The result switches each module back.
std::function<void()> start_evaluating(ModuleRef model);

}  // namespace muster::core

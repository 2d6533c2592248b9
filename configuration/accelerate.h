#pragma once

#include "configuration/document.h"

// Accelerate's keys and flags, from 2021 on, in terms of Muster's settings.
namespace muster::configuration {

/// What is said at each level.
struct Statements {
  /// Accelerate's file, if that is what was read.
  Document keys;
  /// Muster's file, if that is.
  Layer toml;
  Layer environment;
  Document flags;
};

/// Lays each level over the one below, and translates what results. Nothing that a higher level
/// makes moot is refused or remarked on.
Layer translate(const Statements& statements, Notices& notices);

}  // namespace muster::configuration

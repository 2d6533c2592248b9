#pragma once

#include "launcher/config/batch_sizes.h"
#include "launcher/config/document.h"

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

struct Translation {
  Layer given;
  /// They give a setting only once the ranks are counted.
  std::optional<BatchSizes> batch_sizes;
};

/// Lays each level over the one below, and translates what results. Nothing that a higher level
/// makes moot is refused or remarked on.
Translation translate(const Statements& statements, Warnings& warnings);

}  // namespace muster::configuration

#pragma once

#include <memory>

#include "core/comm/communicator.h"
#include "core/comm/membership.h"
#include "settings/settings.h"

namespace muster::detail {

/// What is true of the whole process: which rank it is, and how it reaches the others.
struct Job {
  Settings settings;
  core::Membership membership;
  std::unique_ptr<core::Communicator> communicator;

  /// The first call meets the other ranks.
  static Job& of_this_process();
};

}  // namespace muster::detail

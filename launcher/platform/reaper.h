#pragma once

#include <sys/types.h>

#include "base/descriptor.h"
#include "base/seconds.h"

namespace muster::launcher {

/// A small process that kills the ranks' sessions if the launcher dies without doing so.
/// The kernel's parent-death signal reaches only the ranks themselves, not what they started.
class Reaper {
 public:
  /// Forks, so no other thread may be running. With `grace`, those that it watches get SIGTERM,
  /// and that long to clean up.
  explicit Reaper(Seconds grace = {});
  Reaper(const Reaper&) = delete;
  Reaper& operator=(const Reaper&) = delete;
  ~Reaper();

  /// Called by a new rank, between fork and exec.
  void watch_this_process() const;

 private:
  Seconds grace_;
  pid_t pid_ = -1;
  Descriptor writer_;
};

}  // namespace muster::launcher

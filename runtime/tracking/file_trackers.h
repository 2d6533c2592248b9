#pragma once

#include <muster/tracker.h>

#include <functional>

namespace muster::detail {

/// What tells the records that a run may take back from those of other runs in the same folder.
struct Launch {
  /// The same for all starts of a job. Empty if it has only one.
  std::string name;
  /// If so, it goes on from an earlier launch.
  std::function<bool()> has_loaded_state;
};

std::shared_ptr<Tracker> make_json_lines_tracker(const std::filesystem::path& folder,
                                                 Launch launch);
std::shared_ptr<Tracker> make_tensorboard_tracker(const std::filesystem::path& folder,
                                                  Launch launch);

}  // namespace muster::detail

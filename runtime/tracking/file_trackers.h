#pragma once

#include <muster/tracker.h>

namespace muster::detail {

std::shared_ptr<Tracker> make_json_lines_tracker(const std::filesystem::path& folder);
std::shared_ptr<Tracker> make_tensorboard_tracker(const std::filesystem::path& folder);

}  // namespace muster::detail

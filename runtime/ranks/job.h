#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "core/comm/labelled.h"
#include "core/comm/membership.h"
#include "settings/settings.h"

namespace muster::detail {

/// What is true of the whole process: which rank it is, and how it reaches the others.
struct Job {
  Settings settings;
  core::Membership membership;
  std::unique_ptr<core::ProcessGroup> process_group;
  /// The same, for each model that has been prepared, in order.
  std::deque<core::LabelledCommunicator> model_process_groups{};
  /// See `PartialState::set_trigger`.
  std::atomic<bool> trigger = false;

  using Connect =
      std::function<std::unique_ptr<core::ProcessGroup>(const Settings&, const core::Membership&)>;

  /// Chooses the device and the back end.
  static std::unique_ptr<core::ProcessGroup> connect_as_set(const Settings& settings,
                                                            const core::Membership& membership);
  /// For a loss that a destructor finds: says so now, and turns an exit status of 0 into 1.
  static void fail_at_exit(const std::string& message);
  /// The first call meets the other ranks.
  static Job& of_this_process(const Connect& connect = connect_as_set);
};

}  // namespace muster::detail

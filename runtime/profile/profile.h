#pragma once

#include <ATen/record_function.h>

#include <filesystem>

#include "core/trace.h"
#include "runtime/profile/device_activity.h"
#include "runtime/step/training.h"

namespace muster::detail {

/// Records this rank's operators and collectives for as long as it lives.
class Profile {
 public:
  /// Collective.
  explicit Profile(Training& training);
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile();

  /// Collective. As `Accelerator::stop_profile`.
  std::string finish(const std::filesystem::path& trace_file);

 private:
  std::vector<core::Span> stop();

  Training& training_;
  /// Empty on the CPU, whose operators take as long as their calls.
  std::optional<DeviceActivity> device_;
  std::optional<at::CallbackHandle> callback_;
  std::chrono::steady_clock::time_point start_;
  std::uint64_t steps_before_;
};

}  // namespace muster::detail

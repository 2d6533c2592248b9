#include "runtime/profile/device_activity.h"

#include <torch/csrc/autograd/profiler_kineto.h>
#include <torch/cuda.h>

#include "base/fail.h"
#include "core/text.h"

namespace muster::detail {

DeviceActivity::DeviceActivity(c10::DeviceType device) : device_(device) {
  namespace profiler = torch::profiler::impl;
  if (profiler::profilerEnabled()) {
    fail("start_profile() was called while LibTorch's own profiler runs; end that first");
  }
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  const std::set activities = {device == c10::kCUDA ? profiler::ActivityType::CUDA
                                                    : profiler::ActivityType::CPU};
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
}

DeviceActivity::~DeviceActivity() {
  try {
    if (is_recording_) torch::autograd::profiler::disableProfiler();
  } catch (const c10::Error& error) {
    core::warn("could not end the profile: " + core::plain_message(error));
  }
}

std::vector<core::Span> DeviceActivity::stop() {
  if (device_ == c10::kCUDA) torch::cuda::synchronize();
  is_recording_ = false;
  const auto result = torch::autograd::profiler::disableProfiler();
  // Kineto counts from the Unix epoch.
  const auto epoch =
      std::chrono::steady_clock::now() - std::chrono::system_clock::now().time_since_epoch();
  std::vector<core::Span> spans;
  for (const auto& event : result->events()) {
    if (event.deviceType() != device_) continue;
    const auto start = epoch + std::chrono::nanoseconds(event.startNs());
    spans.push_back({core::Activity::kDevice, event.name(), start,
                     start + std::chrono::nanoseconds(event.durationNs()),
                     event.deviceResourceId()});
  }
  return spans;
}

}  // namespace muster::detail

#pragma once

#include <c10/core/DeviceType.h>

#include "core/trace.h"

namespace muster::detail {

/// Has Kineto record what a device does, on its own clock. The host runs ahead of a GPU, so its
/// times show only when work was launched. It must end on the thread that made it.
class DeviceActivity {
 public:
  /// For CUDA or the CPU. Throws if LibTorch's profiler is running already.
  explicit DeviceActivity(c10::DeviceType device);
  DeviceActivity(const DeviceActivity&) = delete;
  DeviceActivity& operator=(const DeviceActivity&) = delete;
  ~DeviceActivity();

  /// Waits for the device.
  std::vector<core::Span> stop();

 private:
  c10::DeviceType device_;
  bool is_recording_ = true;
};

}  // namespace muster::detail

#pragma once

#include "core/comm/device/copy_stream.h"

namespace muster::fsdp {

/// How offloaded shards reach the device, and their gradients leave it, while it computes. The two
/// directions do not wait for each other.
struct OffloadStreams {
  explicit OffloadStreams(c10::Device device) : uploads(device), downloads(device) {}

  /// Makes the host wait until it has the gradients.
  void finish_downloads() {
    downloads.synchronize();
    last_download = {};
  }

  core::CopyStream uploads;
  core::CopyStream downloads;
  /// It keeps its gradients on the device. Replacing it makes the device wait for it.
  core::Work last_download;
};

}  // namespace muster::fsdp

#pragma once

#include <c10/core/Event.h>

#include <mutex>

#include "core/comm/process_group.h"

namespace muster::core {

/// A flat tensor on the CPU that `device` can read and write while the host goes on.
at::Tensor empty_pinned(c10::Device device, std::int64_t count, at::ScalarType dtype);

/// A side stream for copies between a device and pinned memory, which so overlap with computing.
/// See Note [Streams].
class CopyStream {
 public:
  explicit CopyStream(c10::Device device);
  CopyStream(const CopyStream&) = delete;
  CopyStream& operator=(const CopyStream&) = delete;
  ~CopyStream();

  /// Calls `copies` with this as the current stream, ordered after what the caller's stream has so
  /// far. The host must leave `on_host` alone until `synchronize`. Waiting for the result makes the
  /// caller's stream wait for the copies. So does dropping it, as that may free `on_device`.
  Work run(const at::Tensor& on_host, std::vector<at::Tensor> on_device,
           const std::function<void()>& copies);
  /// Makes the host wait for all copies. Any thread may call it.
  void synchronize();

 private:
  class Copy;

  c10::Stream stream_;
  std::mutex mutex_;
  c10::Event last_;
  /// The host's tensors that copies have used since `synchronize`.
  std::vector<at::Tensor> in_use_;
};

}  // namespace muster::core

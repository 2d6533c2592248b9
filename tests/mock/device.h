#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/ranks/job.h"

// A stand-in for GPUs, so that the device code runs where there is none. Their memory is the
// host's, and their operators are the CPU's. It counts bytes, and checks what a GPU would punish:
// - an operator that mixes tensors of two devices, or of one and the CPU;
// - memory that one stream uses, or frees, with no event ordering that after another stream's use.
// It says nothing of CUDA or NCCL themselves.
namespace muster::test::mock {

inline constexpr c10::DeviceIndex kDeviceCount = 4;
inline const c10::Device kDevice(c10::kPrivateUse1, 0);

/// Makes `mock:0` to `mock:3` usable. It may be called again.
void register_devices();
/// One of them, registered.
c10::Device device(c10::DeviceIndex index);

/// Of one device. The last three count from `reset_usage`.
struct Usage {
  std::size_t bytes = 0;
  std::size_t peak_bytes = 0;
  /// Copied from the CPU or from another device.
  std::size_t received_bytes = 0;
  /// The part of those that came on the side stream from pinned memory.
  std::size_t staged_bytes = 0;
};
Usage usage(c10::Device device);
void reset_usage();

/// Registers the device, and meets the other ranks as the nccl back end would.
std::unique_ptr<core::Transport> connect(const Settings& settings,
                                         const core::Membership& membership);

/// The unordered uses of memory that have been seen since the last call.
std::vector<std::string> take_races();

// For the mock's own files.

void register_streams_and_memory();
void register_operators();
/// A CPU tensor on the same memory. It counts as a use by the current stream.
at::Tensor on_host(const at::Tensor& tensor, bool is_written);
void count_copy(const at::Tensor& source, const at::Tensor& destination);

}  // namespace muster::test::mock

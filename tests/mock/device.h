#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/job.h"

// A stand-in for a GPU, so that the device code runs where there is none. Its memory is the host's,
// and its operators are the CPU's. What it checks is what a GPU would punish:
// - an operator that mixes its tensors with the CPU's;
// - memory that one stream uses, or frees, with no event ordering that after another stream's use.
// It says nothing of CUDA or NCCL themselves.
namespace muster::test::mock {

inline const c10::Device kDevice(c10::kPrivateUse1, 0);

/// Registers the device, and meets the other ranks as the nccl back end would.
std::unique_ptr<core::Communicator> connect(const Settings& settings,
                                            const core::Membership& membership);

/// The unordered uses of memory that have been seen since the last call.
std::vector<std::string> take_races();

// For the mock's own files.

void register_streams_and_memory();
void register_operators();
/// A CPU tensor on the same memory. It counts as a use by the current stream.
at::Tensor on_host(const at::Tensor& tensor, bool is_written);

}  // namespace muster::test::mock

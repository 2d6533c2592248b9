#include <ATen/Context.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <span>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "core/comm/device/device_communicator.h"
#include "core/comm/device/gpus.h"
#include "settings/fail.h"
#include "settings/settings.h"
#include "settings/text.h"

namespace muster::core {
namespace {

/// NCCL takes ranks with different `NCCL_HOSTID`s for different machines, and so lets them share.
std::string identity_of(c10::Device gpu) {
  const auto uuid =
      std::as_bytes(std::span(at::cuda::getDeviceProperties(gpu.index())->uuid.bytes));
  std::string text = host_name() + " " + environment_variable("NCCL_HOSTID").value_or("") + " ";
  for (const std::byte part : uuid) text += fmt::format("{:02x}", static_cast<int>(part));
  return text;
}

void require_a_gpu_each(const std::vector<std::string>& cards) {
  for (auto card = cards.begin(); card != cards.end(); ++card) {
    const auto first = std::find(cards.begin(), card, *card);
    if (first == card) continue;
    fail(
        "ranks {} and {} would share a GPU, which NCCL does not allow; start no more ranks on a "
        "machine than it has GPUs, or give --cpu",
        first - cards.begin(), card - cards.begin());
  }
}

}  // namespace

int usable_gpus() { return at::cuda::device_count(); }

std::shared_ptr<void> allocate_pinned(c10::Device gpu, std::size_t bytes) {
  const c10::DeviceGuard on_gpu(gpu);
  void* memory = nullptr;
  if (cudaHostAlloc(&memory, bytes, cudaHostAllocPortable) != cudaSuccess) {
    cudaGetLastError();  // Or the next kernel would report it.
    return {};
  }
  return {memory, cudaFreeHost};
}

std::unique_ptr<Communicator> make_nccl_communicator(const Membership& membership,
                                                     Seconds timeout) {
  if (usable_gpus() == 0) {
    fail(
        "this job asks for GPUs, but LibTorch sees none; check nvidia-smi, --gpu-ids and "
        "CUDA_VISIBLE_DEVICES, or give --cpu");
  }
  // A scheduler may show each rank its own GPU alone.
  const c10::Device gpu(c10::kCUDA,
                        static_cast<c10::DeviceIndex>(membership.local_rank % usable_gpus()));
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::cuda::set_device(gpu.index(), /*force=*/true);
  if (membership.size == 1) return make_lone_communicator(gpu);

  auto rendezvous = std::make_unique<Rendezvous>(membership, "nccl", identity_of(gpu), timeout);
  require_a_gpu_each(rendezvous->cards());
  // Under torchrun's value it would abort NCCL behind our back, and an aborted collective looks
  // finished. Under this one it only ends the process, if our own watchdog has not by then.
  ::setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3", /*overwrite=*/1);
  // These would turn that watchdog off, and block the thread that starts collectives.
  ::unsetenv("TORCH_NCCL_BLOCKING_WAIT");
  ::unsetenv("NCCL_BLOCKING_WAIT");
  // Waiting for a dump that nobody has asked for would delay the end by minutes.
  ::setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*overwrite=*/0);
  const auto make_backend = [timeout](const Rendezvous& meeting, const std::string& name, int rank,
                                      int size) -> c10::intrusive_ptr<c10d::Backend> {
    auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    // Its watchdog kills the process without saying who was late, so it comes after ours.
    options->timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout + Seconds(60));
    options->group_name = name;
    return c10::make_intrusive<c10d::ProcessGroupNCCL>(meeting.open_part(name), rank, size,
                                                       options);
  };
  return make_device_communicator(gpu, membership, make_backend, std::move(rendezvous), timeout);
}

}  // namespace muster::core

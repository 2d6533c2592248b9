#include <ATen/Context.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/cuda/nccl.h>

#include <algorithm>
#include <span>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "base/fail.h"
#include "base/gpu_files.h"
#include "base/settings.h"
#include "base/text.h"
#include "core/comm/device/device_transport.h"
#include "core/comm/device/gpus.h"
#include "core/comm/device/nccl_setup.h"
#include "core/text.h"

namespace muster::core {
namespace {

/// `ProcessGroupNCCL` would count time that the job is suspended, and then end the process without
/// saying who was late. So our watchdog keeps the time. In nanoseconds, this still fits 64 bits.
constexpr std::chrono::years kNoTimeLimit{100};

device::NcclVersion nccl_of_libtorch() {
  // That of the header which it was compiled with, and not of the library which it has loaded.
  const std::uint64_t packed = torch::cuda::nccl::version();
  const auto field = [packed](int shift) { return static_cast<int>((packed >> shift) & 0xFFFF); };
  return {field(32), field(16), field(0)};
}

device::GpuCard card_of(c10::Device gpu) {
  const auto uuid =
      std::as_bytes(std::span(at::cuda::getDeviceProperties(gpu.index())->uuid.bytes));
  device::GpuCard card{
      .machine = host_name() + " " + environment_variable("NCCL_HOSTID").value_or(""),
      .gpu_files = permitted_gpu_files()};
  for (const std::byte part : uuid) card.uuid += fmt::format("{:02x}", static_cast<int>(part));
  return card;
}

c10::intrusive_ptr<c10d::Backend> make_process_group(const Rendezvous& rendezvous,
                                                     const std::string& name, int rank, int size) {
  auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = kNoTimeLimit;
  options->group_name = name;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(rendezvous.open_part(name), rank, size,
                                                     options);
}

/// Returns a warning if the GPUs are isolated from each other, and else nothing.
std::vector<std::string> check_cards(const std::vector<std::string>& texts) {
  std::vector<device::GpuCard> cards(texts.size());
  std::ranges::transform(texts, cards.begin(), device::GpuCard::from_text);
  device::require_a_gpu_each(cards);
  if (auto warning = device::warning_of_isolation(cards)) return {std::move(*warning)};
  return {};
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

std::unique_ptr<Transport> make_nccl_transport(const Membership& membership, Seconds timeout) {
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
  if (membership.size == 1) return make_local_transport(gpu);

  device::require_same_nccl({NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH}, nccl_of_libtorch());
  auto rendezvous =
      std::make_unique<Rendezvous>(membership, "nccl", card_of(gpu).text(), &check_cards, timeout);
  const std::vector<std::string>& isolation = rendezvous->summary();
  if (!isolation.empty() && membership.rank == 0) warn(isolation.front());
  device::set_nccl_variables(/*are_gpus_isolated=*/!isolation.empty());
  return make_device_transport(gpu, membership, make_process_group, std::move(rendezvous), timeout);
}

}  // namespace muster::core

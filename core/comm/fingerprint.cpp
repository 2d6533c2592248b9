#include "core/comm/fingerprint.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <utility>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/comm/device/copy_stream.h"
#include "core/comm/device/watchdog.h"
#include "core/kernels/parallel_for.h"
#include "core/tensor/operator_call.h"
#include "core/torch/autocast.h"

namespace muster::core {
namespace {

constexpr std::int64_t kHostBlockBytes = std::int64_t{1} << 20;
/// What a device joins at a time.
constexpr std::int64_t kTableBytes = std::int64_t{64} << 20;
/// A prime, so that a table's columns have nothing to do with those of a tensor.
constexpr std::int64_t kTableColumns = 509;

std::uint64_t hash_on_host(const std::vector<at::Tensor>& runs) {
  std::vector<std::span<const std::byte>> blocks;
  std::int64_t total = 0;
  for (const at::Tensor& run : runs) {
    total += run.numel();
    const auto* start = static_cast<const std::byte*>(run.const_data_ptr());
    for (std::int64_t first = 0; first < run.numel(); first += kHostBlockBytes) {
      blocks.emplace_back(start + first,
                          static_cast<std::size_t>(std::min(kHostBlockBytes, run.numel() - first)));
    }
  }
  std::vector<std::uint64_t> hashes(blocks.size());
  const auto hash = [&](std::int64_t begin, std::int64_t end) {
    for (auto i = static_cast<std::size_t>(begin); std::cmp_less(i, end); ++i) {
      hashes[i] = XXH3_64bits(blocks[i].data(), blocks[i].size());
    }
  };
  if (total > kHostBlockBytes) {
    parallel_for(std::ssize(blocks), /*grain=*/1, hash);
  } else {
    hash(0, std::ssize(blocks));
  }
  return fingerprint_of(hashes);
}

/// LibTorch has no hash for a device. So the bytes are laid out as a table of integers, which is
/// summed by row and by column: values that change or move show in those sums.
void add_table_sums(const std::vector<at::Tensor>& runs, std::int64_t bytes,
                    std::vector<at::Tensor>& sums) {
  constexpr std::int64_t kRowBytes = kTableColumns * sizeof(std::int64_t);
  const at::Tensor padding = runs.front().new_zeros({kRowBytes - (bytes % kRowBytes)});
  std::vector<at::Tensor> parts = runs;
  parts.push_back(padding);
  const at::Tensor table = at::cat(parts).view(at::kLong).view({-1, kTableColumns});
  sums.push_back(table.sum(0));
  sums.push_back(table.sum(1));
}

at::Tensor sums_on_device(const std::vector<at::Tensor>& runs) {
  const AutocastScope as_they_are(runs.front().device().type(), std::nullopt);
  std::vector<at::Tensor> sums;
  std::vector<at::Tensor> table;
  std::int64_t bytes = 0;
  for (const at::Tensor& run : runs) {
    for (std::int64_t first = 0; first < run.numel();) {
      const std::int64_t count = std::min(kTableBytes - bytes, run.numel() - first);
      table.push_back(run.narrow(0, first, count));
      first += count;
      bytes += count;
      if (bytes == kTableBytes) {
        add_table_sums(std::exchange(table, {}), std::exchange(bytes, 0), sums);
      }
    }
  }
  if (bytes > 0) add_table_sums(table, bytes, sums);
  return at::cat(sums);
}

}  // namespace

std::uint64_t fingerprint_of(const std::vector<std::string>& lines) {
  std::uint64_t hash = 0;
  for (const std::string& line : lines) hash = XXH3_64bits_withSeed(line.data(), line.size(), hash);
  return hash;
}

std::uint64_t fingerprint_of(std::span<const std::uint64_t> numbers) {
  return XXH3_64bits(numbers.data(), numbers.size_bytes());
}

at::Tensor bytes_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous();
  return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

Fingerprint::Fingerprint(const std::vector<at::Tensor>& tensors) {
  const NoInterception own_operators;
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> on_host;
  std::vector<at::Tensor> on_device;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || tensor.numel() == 0) continue;
    (tensor.is_cpu() ? on_host : on_device).push_back(bytes_of(tensor));
  }
  of_host_ = hash_on_host(on_host);
  if (on_device.empty()) return;
  const at::Tensor sums = sums_on_device(on_device);
  const c10::Device device = sums.device();
  sums_ = empty_pinned(device, sums.numel(), at::kLong);
  sums_.copy_(sums, /*non_blocking=*/true);
  arrival_ = std::make_shared<c10::Event>(device.type());
  arrival_->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

std::uint64_t Fingerprint::get() const {
  if (!arrival_) return of_host_;
  arrival_->synchronize();
  return XXH3_64bits_withSeed(sums_.const_data_ptr(), sums_.nbytes(), of_host_);
}

AwaitedFingerprint::AwaitedFingerprint(const Fingerprint& fingerprint) {
  // It polls, because a wait inside the driver could not be ended.
  std::packaged_task<std::uint64_t(std::stop_token)> wait(
      [fingerprint](const std::stop_token& stop) -> std::uint64_t {
        const c10::Event* arrival = fingerprint.arrival_.get();
        if (arrival != nullptr) device::move_this_thread_to(arrival->device());
        while (arrival != nullptr && !arrival->query()) {
          if (stop.stop_requested()) return 0;
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
        return fingerprint.get();
      });
  value_ = wait.get_future().share();
  if (fingerprint.arrival_) {
    waiter_ = std::jthread(std::move(wait));
  } else {
    wait({});
  }
}

std::optional<std::uint64_t> AwaitedFingerprint::value() const {
  if (value_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return std::nullopt;
  return value_.get();
}

}  // namespace muster::core

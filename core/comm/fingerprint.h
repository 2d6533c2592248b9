#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

// Numbers that stand for values, so that ranks can compare those without sending them.
namespace muster::core {

std::uint64_t fingerprint_of(const std::vector<std::string>& lines);
std::uint64_t fingerprint_of(std::span<const std::uint64_t> numbers);

/// The bits of a tensor's elements, in row-major order. It is a view if it can be.
at::Tensor bytes_of(const at::Tensor& tensor);

/// Of the bits that tensors have when it is made. It is alike only on the same kind of device.
class Fingerprint {
 public:
  /// It waits for no device. An undefined tensor counts as an empty one.
  explicit Fingerprint(const std::vector<at::Tensor>& tensors);

  /// Waits for the device, if there is one.
  std::uint64_t get() const;

 private:
  friend class AwaitedFingerprint;

  std::uint64_t of_host_ = 0;
  /// In pinned memory, where they are once `arrival_` has happened. Undefined without a device.
  at::Tensor sums_;
  std::shared_ptr<c10::Event> arrival_;
};

/// A fingerprint for which a thread of its own waits, so that the host that computes need not.
class AwaitedFingerprint {
 public:
  explicit AwaitedFingerprint(const Fingerprint& fingerprint);

  /// Empty until the device has got that far.
  std::optional<std::uint64_t> value() const;

 private:
  std::shared_future<std::uint64_t> value_;
  std::jthread waiter_;
};

}  // namespace muster::core

#include <muster/device_map.h>

#include <algorithm>
#include <limits>
#include <ostream>
#include <tuple>

#include "base/fail.h"
#include "base/text.h"

namespace muster {
namespace {

constexpr int kLastGpu = std::numeric_limits<c10::DeviceIndex>::max();

[[noreturn]] void refuse_place(std::string_view name) {
  fail("'{:.200}' is no place for weights; expected cpu, disk, or a GPU such as 0 or cuda:0", name);
}

/// LibTorch's own parser lets a large number wrap round.
c10::DeviceIndex gpu_number(const std::string& digits, std::string_view name) {
  const bool is_number = !digits.empty() && digits.size() <= 3 &&
                         std::ranges::all_of(digits, [](char c) { return c >= '0' && c <= '9'; });
  if (!is_number || std::stoi(digits) > kLastGpu) refuse_place(name);
  return static_cast<c10::DeviceIndex>(std::stoi(digits));
}

c10::Device device_named(const std::string& word, std::string_view name) {
  if (word.empty() || word.front() < 'a') return {c10::kCUDA, gpu_number(word, name)};
  const std::size_t colon = word.find(':');
  const c10::DeviceIndex index =
      colon == std::string::npos ? c10::DeviceIndex{0} : gpu_number(word.substr(colon + 1), name);
  try {
    return {c10::Device(word.substr(0, colon)).type(), index};
  } catch (const c10::Error&) {
    refuse_place(name);
  }
}

}  // namespace

Place::Place(c10::Device device) {
  if (device.is_meta()) refuse_place(device.str());
  if (!device.is_cpu()) device_.emplace(device.type(), std::max(device.index(), {}));
}

Place::Place(int gpu) : Place(std::to_string(gpu)) {}

Place::Place(std::string_view name) {
  const std::string word = lower_snake(trimmed(name));
  *this = word == "disk" ? disk() : Place(device_named(word, name));
}

Place Place::disk() {
  Place place;
  place.device_.reset();
  return place;
}

c10::Device Place::device() const {
  if (!device_) fail("the disk is not a device; ask Place::is_disk() first");
  return *device_;
}

std::string Place::str() const { return device_ ? device_->str() : "disk"; }

std::strong_ordering operator<=>(const Place& left, const Place& right) {
  const auto key = [](const Place& place) {
    const c10::Device device = place.device_.value_or(c10::kCPU);
    return std::tuple(place.is_disk(), device.is_cpu(), device.type(), device.index());
  };
  return key(left) <=> key(right);
}

std::ostream& operator<<(std::ostream& stream, const Place& place) { return stream << place.str(); }

}  // namespace muster

#include "offload/plan/budgets.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/cuda.h>

#include <algorithm>
#include <array>
#include <limits>

#include "base/fail.h"
#include "base/memory.h"
#include "base/text.h"
#include "core/text.h"

namespace muster::offload {
namespace {

/// Less what activations and the stacks of threads will take.
std::uint64_t free_for_weights_on_host() {
  const std::uint64_t free = std::min(available_memory(), allocatable_memory());
  const std::uint64_t least = (64 + (8 * static_cast<std::uint64_t>(at::get_num_threads()))) << 20;
  return free - std::max(free / 10, std::min(least, free / 2));
}

MaxMemory free_memory() {
  MaxMemory budgets{{Place(), free_for_weights_on_host()}};
  const int gpus = static_cast<std::uint8_t>(torch::cuda::device_count());
  for (int gpu = 0; gpu < gpus; ++gpu) {
    try {
      at::globalContext().lazyInitDevice(c10::kCUDA);
      budgets[gpu] = c10::getDeviceAllocator(c10::kCUDA)
                         ->getMemoryInfo(static_cast<c10::DeviceIndex>(gpu))
                         .first;
    } catch (const c10::Error& error) {
      core::warn(fmt::format("the plan leaves out cuda:{}, whose free memory cannot be read: {}",
                             gpu, core::plain_message(error)));
    }
  }
  return budgets;
}

}  // namespace

MaxMemory budgets_for(const PlanOptions& options) {
  return options.max_memory.empty() ? free_memory() : options.max_memory;
}

std::uint64_t budget_of(const MaxMemory& budgets, const Place& place) {
  if (const auto found = budgets.find(place); found != budgets.end()) return found->second;
  return place.is_disk() ? std::numeric_limits<std::uint64_t>::max() : 0;
}

}  // namespace muster::offload

namespace muster {

MaxMemory parse_max_memory(std::string_view text) {
  // Accelerate's users have them as Python's dicts: {0: "10GiB", "cpu": "30GiB"}.
  std::string plain(trimmed(text));
  if (plain.starts_with('{') && plain.ends_with('}')) plain = plain.substr(1, plain.size() - 2);
  std::erase_if(plain, [](char c) { return c == '"' || c == '\''; });

  MaxMemory budgets;
  for (const std::string& item : split(plain, ',')) {
    try {
      const std::size_t sign = item.find_last_of("=:");
      if (sign == std::string::npos || std::ranges::count(item, '=') > 1 ||
          lower_snake(item.substr(0, sign + 1)) == "cuda:") {
        fail("expected places and sizes with commas between them, as in 0=10GiB,cpu=1.5GiB");
      }
      const Place place(item.substr(0, sign));
      if (!budgets.emplace(place, parse_size(item.substr(sign + 1))).second) {
        fail("{} has a budget already", place.str());
      }
    } catch (const Error& error) {
      fail("cannot read '{:.200}' in the memory budgets '{:.200}': {}", item, text, error.what());
    }
  }
  return budgets;
}

}  // namespace muster

#pragma once

#include <c10/core/Device.h>

#include <array>
#include <string>

namespace muster::core::gpu {

/// Each is across and down.
struct Grid {
  std::array<std::int64_t, 2> blocks;
  std::array<std::int64_t, 2> threads;
};

int multiprocessors_of(c10::Device gpu);

void launch_with(c10::Device gpu, const std::string& name, const Grid& grid, void** arguments);

/// Runs a kernel of kernels.cu on that GPU's current stream. `name` is written as in C++, with its
/// template arguments. The arguments must have the sizes of the kernel's own.
template <typename... Arguments>
void launch(c10::Device gpu, const std::string& name, const Grid& grid, Arguments... arguments) {
  std::array addresses = {static_cast<void*>(&arguments)...};
  launch_with(gpu, name, grid, addresses.data());
}

}  // namespace muster::core::gpu

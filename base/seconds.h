#pragma once

#include <chrono>

namespace muster {

using Seconds = std::chrono::duration<double>;

}  // namespace muster

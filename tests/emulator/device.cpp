#include "tests/gpu/on_gpu.h"

std::optional<c10::Device> muster::test::kernel_device() { return c10::kCPU; }

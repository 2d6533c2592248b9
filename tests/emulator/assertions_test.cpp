#include "core/kernels/gpu/kernels.h"
#include "tests/gpu/on_gpu.h"

namespace muster::test {
namespace {

// On a GPU, a failed assertion would spoil the context for all later tests.
TEST(EmulatedKernelDeathTest, ALabelOutOfRangeStopsTheLoss) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  for (const std::int64_t label : {-1, 8}) {
    EXPECT_DEATH(core::gpu::score_rows(torch::zeros({1, 8}), torch::tensor({label}), {}, 0),
                 "label out of range");
  }
}

}  // namespace
}  // namespace muster::test

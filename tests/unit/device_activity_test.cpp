#include "runtime/profile/device_activity.h"

#include "tests/support/matchers.h"

namespace muster::test {
namespace {

TEST(DeviceActivity, GivesKinetosEventsOnTheClockOfTheTrace) {
  using std::chrono::steady_clock;
  const torch::Tensor square = torch::ones({64, 64});
  detail::DeviceActivity activity(c10::kCPU);
  EXPECT_THAT([] { detail::DeviceActivity second(c10::kCPU); }, fails_with("profiler"));
  const auto before = steady_clock::now();
  square.mm(square);
  const auto after = steady_clock::now();

  const std::vector<core::Span> spans = activity.stop();
  const auto product = std::ranges::find(spans, "aten::mm", &core::Span::name);
  ASSERT_NE(product, spans.end());
  const std::chrono::milliseconds skew(100);
  EXPECT_GT(product->start, before - skew);
  EXPECT_GT(product->end, product->start);
  EXPECT_LT(product->end, after + skew);
}

}  // namespace
}  // namespace muster::test

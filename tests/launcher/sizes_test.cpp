#include "base/text.h"
#include "tests/support/matchers.h"

namespace muster::test {
namespace {

TEST(Sizes, AreReadAsPeopleTypeThem) {
  EXPECT_EQ(parse_size("500"), 500U);
  EXPECT_EQ(parse_size("10gb"), 10'000'000'000U);
  EXPECT_EQ(parse_size(" 1.5 MB "), 1'500'000U);
  EXPECT_EQ(parse_size("2GiB"), std::uint64_t{2} << 30);
  for (const char* bad : {"", "GB", "-1MB", "1,5GB", "5 apples", "nan", "1e30", "5GB5"}) {
    EXPECT_THAT([&] { parse_size(bad); }, fails_with("such as 500MB")) << bad;
  }
}

}  // namespace
}  // namespace muster::test

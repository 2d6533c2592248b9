// What a program's user reads when it fails.

#include <ATen/ops/empty.h>
#include <c10/core/impl/alloc_cpu.h>
#include <muster/run.h>

#include "core/torch/cpu_allocator.h"
#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"

namespace muster::test {
namespace {

constexpr std::int64_t kMoreThanAnyMemory = std::int64_t{1} << 60;

std::string report_of(const std::function<void()>& body) {
  testing::internal::CaptureStderr();
  EXPECT_EQ(muster::run(body), 1);
  return testing::internal::GetCapturedStderr();
}

TEST(Messages, OfAFailedAllocationAreOneLine) {
  const auto one_line = testing::ElementsAre(mentions("can't allocate", "1152921504606846976"));
  EXPECT_THAT(lines_of(report_of([] { c10::alloc_cpu(kMoreThanAnyMemory); })), one_line);
  // Also for a program that prints the exception itself.
  core::use_caching_cpu_allocator();
  try {
    at::empty({kMoreThanAnyMemory}, at::kByte);
    ADD_FAILURE() << "it was allocated";
  } catch (const c10::OutOfMemoryError& error) {
    EXPECT_THAT(lines_of(error.what()), one_line);
  }
}

TEST(Messages, ThatAreTooLongKeepTheirStartAndEndInWholeLetters) {
  std::string letters;
  for (int i = 0; i < 100'000; ++i) letters += "€";
  const std::string report =
      report_of([&] { throw std::runtime_error("thing" + letters + "remedy"); });
  EXPECT_THAT(report, mentions("error: thing€", "€ [", " bytes left out] €", "€remedy\n"));
  EXPECT_LT(report.size(), 4096U);
}

}  // namespace
}  // namespace muster::test

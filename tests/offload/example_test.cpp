#include "tests/offload/harness.h"

namespace muster::test {
namespace {

TEST(BigModelExample, RunsFromDiskAndGivesTheSameOutput) {
  const TempDir folder;
  const Outcome job = run({"env", "-C", folder.path(), program("muster-example-big-model")});
  ASSERT_EQ(job.status, 0) << job.err;
  EXPECT_THAT(job.out, mentions("disk"));
  const std::string last = lines_of(job.out).back();
  EXPECT_LT(std::stod(last.substr(last.find(':') + 1)), 1e-6);
}

}  // namespace
}  // namespace muster::test

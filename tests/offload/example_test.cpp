#include "tests/offload/harness.h"
#include "tests/support/source_tree.h"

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

TEST(BigModelExample, IsWhatTheManualShows) {
  const std::string manual = read_file(source_file("docs/big-models.md"));
  const std::string fence = "```cpp\n";
  const std::size_t start = manual.find(fence) + fence.size();
  std::string indented;
  for (const std::string& line :
       lines_of(manual.substr(start, manual.find("```", start) - start))) {
    indented += (line.empty() ? "" : "  ") + line + "\n";
  }
  EXPECT_THAT(indented, mentions("load_checkpoint_and_dispatch"));
  EXPECT_THAT(read_file(source_file("apps/examples/big_model.cpp")), mentions(indented));
}

}  // namespace
}  // namespace muster::test

#include "core/comm/device/nccl_setup.h"

#include <cstdlib>
#include <map>

#include "base/text.h"
#include "tests/support/matchers.h"

namespace muster::test {
namespace {

using core::device::GpuCard;

TEST(NcclSetup, HeadersMayDifferOnlyInThePatchLevel) {
  using core::device::require_same_nccl;
  EXPECT_NO_THROW(require_same_nccl({2, 28, 3}, {2, 28, 9}));
  EXPECT_THAT([] { require_same_nccl({2, 27, 9}, {2, 28, 9}); },
              fails_with("NCCL 2.27.9", "that of 2.28.9", "LibTorchCuda_NCCL_DIR"));
  EXPECT_THAT([] { require_same_nccl({3, 28, 9}, {2, 28, 9}); }, fails_with("NCCL 3.28.9"));
}

TEST(NcclSetup, ACardSurvivesTheStore) {
  for (const GpuCard& card :
       {GpuCard{"a b\nc", "0f", {"nvidia0", "nvidia10"}}, GpuCard{"a", "0f"}}) {
    const GpuCard read = GpuCard::from_text(card.text());
    EXPECT_EQ(read.machine, card.machine);
    EXPECT_EQ(read.uuid, card.uuid);
    EXPECT_EQ(read.gpu_files, card.gpu_files);
  }
}

TEST(NcclSetup, RanksShareAGpuOnlyIfTheyPoseAsMachines) {
  using core::device::require_a_gpu_each;
  EXPECT_NO_THROW(require_a_gpu_each({{"a", "0"}, {"a", "1"}, {"a posing", "0"}}));
  EXPECT_THAT([] { require_a_gpu_each({{"a", "0"}, {"a", "1"}, {"a", "0", {"nvidia0"}}}); },
              fails_with("ranks 0 and 2 would share a GPU"));
}

TEST(NcclSetup, GpusAreIsolatedWhenRanksOfOneMachineMayOpenDifferentOnes) {
  using core::device::warning_of_isolation;
  const std::vector<std::string> both = {"nvidia0", "nvidia1"};
  const std::map<std::string, std::vector<GpuCard>> open = {
      {"all may open all", {{"a", "0", both}, {"a", "1", both}}},
      {"a task on each node", {{"a", "0", {"nvidia0"}}, {"b", "1", {"nvidia3"}}}},
      {"no device files", {{"a", "0"}, {"a", "1"}}}};
  for (const auto& [name, cards] : open) {
    EXPECT_EQ(warning_of_isolation(cards), std::nullopt) << name;
  }

  EXPECT_THAT(
      warning_of_isolation(
          {{"a", "0", both}, {"b", "2", {"nvidia2"}}, {"a", "1", both}, {"b", "3", {"nvidia3"}}}),
      testing::Optional(mentions("ranks 1 and 3", "nvidia2", "nvidia3", "allow-task-sharing")));
}

/// The value that a variable ends up with, if the user has `given` it one or none.
std::string nccl_variable(const std::string& name, bool are_gpus_isolated,
                          const std::string& given = "") {
  ::unsetenv(name.c_str());
  if (!given.empty()) ::setenv(name.c_str(), given.c_str(), /*overwrite=*/1);
  core::device::set_nccl_variables(are_gpus_isolated);
  return environment_variable(name).value_or("");
}

TEST(NcclSetup, OnlyIsolatedGpusGoThroughTheHostAndTheUserHasTheLastWord) {
  const std::map<std::string, std::string> through_the_host = {{"NCCL_P2P_DISABLE", "1"},
                                                               {"NCCL_NVLS_ENABLE", "0"},
                                                               {"NCCL_PXN_DISABLE", "1"},
                                                               {"NCCL_CUMEM_HOST_ENABLE", "0"}};
  for (const auto& [name, value] : through_the_host) {
    EXPECT_EQ(nccl_variable(name, true), value) << name;
    EXPECT_EQ(nccl_variable(name, true, "2"), "2") << name;
    EXPECT_EQ(nccl_variable(name, false), "") << name;
  }
}

TEST(NcclSetup, LibTorchNeitherAbortsNorBlocksByItself) {
  EXPECT_EQ(nccl_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", false, "1"), "3");
  EXPECT_EQ(nccl_variable("TORCH_NCCL_BLOCKING_WAIT", false, "1"), "");
  EXPECT_EQ(nccl_variable("TORCH_NCCL_ENABLE_MONITORING", false), "0");
}

}  // namespace
}  // namespace muster::test

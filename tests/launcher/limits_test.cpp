#include <gmock/gmock.h>

#include <map>

#include "base/cgroup.h"
#include "base/gpu_files.h"
#include "base/memory.h"
#include "tests/support/subprocess.h"

namespace muster::test {
namespace {

struct LimitedMachine {
  std::string name;
  /// By path. It has 100 KiB, of which 60 are available.
  std::map<std::string, std::string> files;
  std::uint64_t total = 102400;
  std::uint64_t available = 61440;
  std::optional<double> cores;
};

std::vector<LimitedMachine> limited_machines() {
  const std::string membership = "proc/self/cgroup";
  const std::string mounts = "proc/self/mountinfo";
  const std::string memory = "sys/fs/cgroup/memory/";
  const std::string cpu = "sys/fs/cgroup/cpu,cpuacct/";
  const std::string unlimited = "9223372036854771712\n";
  const auto mounted_from = [](const std::string& top) {
    return "31 20 0:27 " + top + " /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n" +
           "32 20 0:28 " + top + " /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n" +
           "33 20 0:29 " + top + " /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n";
  };
  return {
      {.name = "no cgroups"},
      {.name = "version 1 without limits",
       .files = {{membership, "4:memory:/\n3:cpu,cpuacct:/\n"},
                 {mounts, mounted_from("/")},
                 {memory + "memory.limit_in_bytes", unlimited},
                 {cpu + "cpu.cfs_quota_us", "-1\n"},
                 {cpu + "cpu.cfs_period_us", "100000\n"}}},
      {.name = "version 1 beside an empty version 2, with limits on the job above the step",
       .files = {{membership, "5:cpuset:/x\n4:memory:/job/step\n3:cpu,cpuacct:/job/step\n0::/\n"},
                 {mounts, mounted_from("/")},
                 {memory + "job/memory.limit_in_bytes", "50000\n"},
                 {memory + "job/memory.stat",
                  "rss 1\ntotal_cache 30000\ntotal_rss 7000\ntotal_rss_huge 9\ntotal_shmem 3000\n"},
                 {memory + "job/step/memory.limit_in_bytes", unlimited},
                 {cpu + "job/cpu.cfs_quota_us", "150000\n"},
                 {cpu + "job/cpu.cfs_period_us", "100000\n"},
                 {cpu + "job/step/cpu.cfs_quota_us", "200000\n"},
                 {cpu + "job/step/cpu.cfs_period_us", "50000\n"}},
       .total = 50000,
       .available = 40000,
       .cores = 1.5},
      {.name = "version 1 in a container that sees only its own groups",
       .files = {{membership, "4:memory:/pod/box\n3:cpu,cpuacct:/pod/box/inner\n"},
                 {mounts, mounted_from("/pod/box")},
                 {memory + "memory.limit_in_bytes", unlimited},
                 {memory + "memory.stat", "hierarchical_memory_limit 30000\ntotal_rss 31000\n"},
                 {cpu + "inner/cpu.cfs_quota_us", "50000\n"},
                 {cpu + "inner/cpu.cfs_period_us", "100000\n"}},
       .total = 30000,
       .available = 0,
       .cores = 0.5},
      {.name = "version 2 in an unusual place, with a colon in a name",
       .files = {{membership, "0::/job:7/step\n"},
                 {mounts, "30 20 0:26 / /groups rw - cgroup2 none rw,nsdelegate\n"},
                 {"groups/job:7/memory.max", "20000\n"},
                 {"groups/job:7/memory.stat", "anon 500\nfile 9000\nshmem 100\n"},
                 {"groups/job:7/cpu.max", "max 100000\n"},
                 {"groups/job:7/step/memory.max", "max\n"},
                 {"groups/job:7/step/cpu.max", "300000 100000\n"}},
       .total = 20000,
       .available = 19400,
       .cores = 3}};
}

TEST(Limits, OfCgroupsAreSeenUnderBothVersions) {
  for (LimitedMachine& machine : limited_machines()) {
    SCOPED_TRACE(machine.name);
    const TempDir root;
    machine.files["proc/meminfo"] = "MemTotal:  100 kB\nMemAvailable:  60 kB\n";
    for (const auto& [path, text] : machine.files) {
      std::filesystem::create_directories((root.path() / path).parent_path());
      write_file(root / path, text);
    }
    EXPECT_EQ(total_memory(root.path()), machine.total);
    EXPECT_EQ(available_memory(root.path()), machine.available);
    EXPECT_EQ(cgroup::cpu_quota(root.path()), machine.cores);
  }
}

TEST(Limits, OnlyGpusThatCanBeOpenedCount) {
  const TempDir dev;
  for (const char* name : {"nvidia2", "nvidia10", "nvidia", "nvidiactl", "nvidia-uvm", "null"}) {
    write_file(dev / name, "");
  }
  // Listed, and yet closed even to root.
  std::filesystem::create_symlink("nowhere", dev / "nvidia0");
  EXPECT_THAT(permitted_gpu_files(dev.path()), testing::ElementsAre("nvidia10", "nvidia2"));
}

}  // namespace
}  // namespace muster::test

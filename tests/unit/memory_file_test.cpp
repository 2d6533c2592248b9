#include "core/comm/memory_file.h"

#include <fmt/format.h>

#include "tests/support/matchers.h"

namespace muster::test {
namespace {

TEST(MemoryFile, IsPrivateAndOpensOnlyUnderItsName) {
  using std::filesystem::perms;
  const Descriptor file = core::create_memory_file("muster-one", 4096);
  const std::string path = fmt::format("/proc/{}/fd/{}", ::getpid(), file.get());
  EXPECT_EQ(std::filesystem::status(path).permissions(), perms::owner_read | perms::owner_write);
  EXPECT_TRUE(core::open_memory_file(path, "muster-one"));
  EXPECT_FALSE(core::open_memory_file(path, "muster-two"));
}

}  // namespace
}  // namespace muster::test

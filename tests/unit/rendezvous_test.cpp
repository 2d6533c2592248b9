#include "core/comm/rendezvous.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <cstdio>
#include <future>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "core/comm/shm/segment.h"
#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

TEST(Rendezvous, RestartedRanksFindNoOldCardsInALaunchersStore) {
  Descriptor socket = Address::resolve(kLoopback, 0).bind();
  const int port = Address::local_end(socket).port();
  const c10d::TCPStore server(kLoopback, {.port = static_cast<std::uint16_t>(port),
                                          .isServer = true,
                                          .waitWorkers = false,
                                          .masterListenFd = socket.release()});
  const auto meet = [&](int rank, const std::string& card) {
    const core::Membership place{.rank = rank,
                                 .size = 2,
                                 .host = kLoopback,
                                 .port = port,
                                 .launcher_serves_store = true,
                                 .run_id = "job"};
    return core::Rendezvous(place, "test", card, Seconds(30)).cards();
  };
  for (const std::string attempt : {"0", "1"}) {
    auto other = std::async(std::launch::async, meet, 1, "b" + attempt);
    const std::vector<std::string> expected = {"a" + attempt, "b" + attempt};
    EXPECT_EQ(meet(0, "a" + attempt), expected);
    EXPECT_EQ(other.get(), expected);
  }
}

TEST(Rendezvous, AStoreThatIsSuspendedEndsTheWait) {
  Descriptor socket = Address::resolve(kLoopback, 0).bind();
  const core::Membership place{
      .rank = 1, .size = 2, .host = kLoopback, .port = Address::local_end(socket).port()};
  // It stays open, so that the abandoned thread stays asleep.
  ASSERT_EQ(::listen(socket.release(), 8), 0);
  EXPECT_THAT([&] { core::Rendezvous(place, "test", "", Seconds(1)).cards(); },
              fails_with("has not answered for 1 s"));
}

TEST(Rendezvous, ACardCannotMakeARankMapAnOrdinaryFile) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  const int number = ::fileno(file.get());
  struct stat status{};
  ASSERT_EQ(::fstat(number, &status), 0);
  const std::string card = fmt::format("/proc/self/fd/{} {}", number, status.st_ino);
  EXPECT_THAT([&] { core::shm::Segment::open(card, 1); }, fails_with("it is another file"));
}

}  // namespace
}  // namespace muster::test

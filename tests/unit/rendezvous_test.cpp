#include "core/comm/rendezvous.h"

#include <future>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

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

}  // namespace
}  // namespace muster::test

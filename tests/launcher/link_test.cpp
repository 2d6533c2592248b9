#include "launcher/link.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <nlohmann/json.hpp>

namespace muster::test {
namespace {

/// What a link makes of a frame that names a stalled rank.
std::optional<launcher::Message> receive_stalled(const nlohmann::json& rank) {
  std::array<int, 2> ends{};
  EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  launcher::Link link{Descriptor(ends[0]), Seconds(1)};
  const Descriptor other_end(ends[1]);
  std::string frame;
  const std::size_t kind = launcher::Message(launcher::Stalled{}).index();
  nlohmann::json::to_msgpack({kind, {{"rank", rank}}}, frame);
  frame.insert(0, fmt::format("muster:{:08x}", frame.size()));
  EXPECT_EQ(::send(other_end.get(), frame.data(), frame.size(), 0), std::ssize(frame));
  return link.receive();
}

TEST(LinkBetweenLaunchers, TakesOnlyWholeNumbers) {
  const auto message = receive_stalled(3);
  EXPECT_TRUE(message && std::get<launcher::Stalled>(*message).rank == 3);
  EXPECT_FALSE(receive_stalled(2.5));
  EXPECT_FALSE(receive_stalled(1e30));
}

}  // namespace
}  // namespace muster::test

#include "launcher/rendezvous/link.h"

#include <sys/socket.h>

#include <array>
#include <nlohmann/json.hpp>

#include "tests/support/matchers.h"

namespace muster::test {
namespace {

/// What becomes of a message that names a stalled rank.
std::optional<launcher::Message> decode_stalled(const nlohmann::json& rank) {
  std::string bytes;
  const std::size_t kind = launcher::Message(launcher::Stalled{}).index();
  nlohmann::json::to_msgpack({kind, {{"rank", rank}}}, bytes);
  return launcher::decode_message(bytes);
}

TEST(LinkBetweenLaunchers, TakesOnlyWholeNumbers) {
  const auto message = decode_stalled(3);
  EXPECT_TRUE(message && std::get<launcher::Stalled>(*message).rank == 3);
  EXPECT_FALSE(decode_stalled(2.5));
  EXPECT_FALSE(decode_stalled(1e30));
}

TEST(LinkBetweenLaunchers, TakesNoMoreArraysInArraysThanAStackCanHold) {
  EXPECT_FALSE(launcher::decode_message(std::string(1 << 19, '\x91')));
}

TEST(LinkBetweenLaunchers, DoesNotCarryTheRanksSecret) {
  EXPECT_THAT(launcher::encode_message(launcher::Start{.run_id = "name", .secret = "hidden"}),
              testing::AllOf(mentions("name"), testing::Not(mentions("hidden"))));
}

using Role = Connection::Role;
using Fault = Connection::Fault;

/// One end of a connection, whose bytes the test carries.
class End {
 public:
  explicit End(Role role, const std::string& secret = "open sesame")
      : connection(open_sockets(), role, Secret(secret), Seconds(5)) {}

  /// What it has sent since the last call.
  std::string sent() {
    connection.shake_hands();
    std::string bytes(1 << 16, '\0');
    const ssize_t count = ::recv(wire_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    return bytes.substr(0, static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }

  /// Returns what it was given.
  std::string give(const std::string& bytes) const {
    ::send(wire_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    return bytes;
  }

 private:
  Descriptor open_sockets() {
    std::array<int, 2> ends{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    wire_ = Descriptor(ends[1]);
    return Descriptor(ends[0]);
  }

  Descriptor wire_;

 public:
  Connection connection;
};

struct Recording {
  std::string of_client;
  std::string of_server;
};

Recording carry_between(End& client, End& server) {
  Recording recording;
  for (int round = 0; round < 3; ++round) {
    recording.of_client += server.give(client.sent());
    recording.of_server += client.give(server.sent());
  }
  return recording;
}

TEST(Handshake, LetsMessagesPassBothWaysAndShowsNeitherThemNorTheSecret) {
  End client(Role::kClient);
  End server(Role::kServer);
  client.connection.send("a question");
  client.connection.send("");
  server.connection.send("an answer");
  const Recording wire = carry_between(client, server);
  EXPECT_EQ(server.connection.receive(), "a question");
  EXPECT_EQ(server.connection.receive(), "");
  EXPECT_EQ(server.connection.receive(), std::nullopt);
  EXPECT_EQ(client.connection.receive(), "an answer");
  for (const char* text : {"sesame", "question", "answer"}) {
    EXPECT_THAT(wire.of_client + wire.of_server, testing::Not(mentions(text)));
  }
}

TEST(Handshake, WorksOneByteAtATime) {
  End client(Role::kClient);
  End server(Role::kServer);
  client.connection.send("slow");
  std::vector<std::string> heard;
  for (int round = 0; round < 3; ++round) {
    for (const char byte : client.sent()) {
      server.give({byte});
      if (const auto message = server.connection.receive()) heard.push_back(*message);
    }
    client.give(server.sent());
  }
  EXPECT_THAT(heard, testing::ElementsAre("slow"));
}

TEST(Handshake, TellsBothEndsOfAnotherSecretAndGivesTheClientNoProof) {
  End client(Role::kClient, "a guess");
  End server(Role::kServer);
  server.connection.send("private");
  EXPECT_THAT(carry_between(client, server).of_server, testing::EndsWith(std::string(32, '\0')));
  EXPECT_EQ(client.connection.fault(), Fault::kWrongSecret);
  EXPECT_EQ(server.connection.fault(), Fault::kWrongSecret);
}

TEST(Handshake, CannotBePlayedAgainToEitherEnd) {
  End client(Role::kClient);
  End server(Role::kServer);
  const Recording wire = carry_between(client, server);
  ASSERT_TRUE(client.connection.is_trusted() && server.connection.is_trusted());
  for (const auto& [role, bytes] :
       {std::pair(Role::kServer, wire.of_client), {Role::kClient, wire.of_server}}) {
    End later(role);
    later.give(bytes);
    EXPECT_FALSE(later.connection.shake_hands());
    EXPECT_EQ(later.connection.fault(), Fault::kWrongSecret);
  }
}

TEST(Handshake, DoesNotTakeAClientsOwnWordsForTheServers) {
  End client(Role::kClient);
  for (int round = 0; round < 2; ++round) client.give(client.sent());
  EXPECT_FALSE(client.connection.shake_hands());
  EXPECT_EQ(client.connection.fault(), Fault::kWrongSecret);
}

TEST(Handshake, EndsAtTheFirstWordsOfAnotherProtocol) {
  End server(Role::kServer);
  server.give("GET /");
  EXPECT_EQ(server.sent(), "");
  EXPECT_EQ(server.connection.fault(), Fault::kForeign);
}

TEST(SealedMessages, AreNotTakenWithAnyByteChanged) {
  for (std::size_t position = 0, size = 1; position < size; ++position) {
    End client(Role::kClient);
    End server(Role::kServer);
    carry_between(client, server);
    client.connection.send("text");
    std::string bytes = client.sent();
    size = bytes.size();
    bytes.at(position) ^= 1;
    server.give(bytes);
    EXPECT_EQ(server.connection.receive(), std::nullopt);
    EXPECT_THAT(server.connection.loss(), mentions("changed on its way"));
  }
}

TEST(SealedMessages, AreNotTakenTwiceOrByTheirSender) {
  End client(Role::kClient);
  End server(Role::kServer);
  carry_between(client, server);
  client.connection.send("once");
  const std::string bytes = client.give(client.sent());
  server.give(bytes + bytes);
  EXPECT_EQ(server.connection.receive(), "once");
  for (End* end : {&client, &server}) {
    EXPECT_EQ(end->connection.receive(), std::nullopt);
    EXPECT_THAT(end->connection.loss(), mentions("changed on its way"));
  }
}

}  // namespace
}  // namespace muster::test

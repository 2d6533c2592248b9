#include "core/comm/rendezvous.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <cstdio>
#include <future>
#include <random>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "core/comm/shm/segment.h"
#include "core/comm/store/client.h"
#include "core/comm/store/server.h"
#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

TEST(Rendezvous, RestartedRanksFindNoOldCardsInALaunchersStore) {
  Descriptor socket = Address::resolve(kLoopback, 0).bind();
  const int port = Address::local_end(socket).port();
  c10d::TCPStore server(kLoopback, {.port = static_cast<std::uint16_t>(port),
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
    return std::make_unique<core::Rendezvous>(place, "test", card, std::identity(), Seconds(30));
  };
  for (const std::string attempt : {"0", "1"}) {
    auto other = std::async(std::launch::async, meet, 1, "b" + attempt);
    const std::vector<std::string> expected = {"a" + attempt, "b" + attempt};
    const auto first = meet(0, "a" + attempt);
    EXPECT_EQ(first->summary(), expected);
    EXPECT_EQ(other.get()->summary(), expected);
  }
  // Anyone can read that store, so it holds only a token for each rank, and the ports.
  for (const std::string& key : server.listKeys()) {
    EXPECT_THAT(server.get_to_str(key), testing::MatchesRegex("[0-9a-f]{64}|[0-9]+")) << key;
  }
}

TEST(Rendezvous, RankZeroAloneReadsTheCardsAndItsRefusalReachesAll) {
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  std::atomic<int> readings = 0;
  const auto meet = [&](int rank) {
    const core::Membership place{
        .rank = rank, .size = 3, .host = kLoopback, .port = Address::local_end(reservation).port()};
    const auto refuse = [&](const std::vector<std::string>& cards) -> std::vector<std::string> {
      ++readings;
      throw Error(cards.at(0) + cards.at(1) + cards.at(2) + " do not agree");
    };
    EXPECT_THAT([&] { core::Rendezvous(place, "test", std::to_string(rank), refuse, Seconds(30)); },
                fails_with("012 do not agree"));
  };
  {
    const std::jthread first(meet, 1);
    const std::jthread second(meet, 2);
    meet(0);
  }
  EXPECT_EQ(readings, 1);
}

TEST(Rendezvous, NeitherStrangersNorARankOfAnotherJobTakeAPlaceOrHoldItUp) {
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  const Address address = Address::local_end(reservation);
  const auto meet = [&](int rank, const std::string& job) {
    const core::Membership place{
        .rank = rank, .size = 2, .host = kLoopback, .port = address.port(), .run_id = job};
    return std::make_unique<core::Rendezvous>(place, "test", job, std::identity(), Seconds(30));
  };
  auto first = std::async(std::launch::async, meet, 0, "ours");
  EXPECT_THAT([&] { meet(1, "theirs"); }, fails_with("has another secret", "MASTER_PORT"));

  std::vector<Descriptor> strangers;
  const std::string mark = "muster/2";
  std::vector<std::string> texts = {"GET / HTTP/1.1\r\n", mark, mark + std::string(40, 'x'),
                                    mark + std::string(1 << 19, 'x')};
  texts.resize(200);
  for (const std::string& text : texts) {
    ASSERT_TRUE(strangers.emplace_back(address.try_connect(Seconds(5))));
    ::send(strangers.back().get(), text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  }
  const auto second = meet(1, "ours");
  const auto server = first.get();
  EXPECT_THAT(server->summary(), testing::ElementsAre("ours", "ours"));
  second->open_part("part")->set("key", "value");
  EXPECT_EQ(server->open_part("part")->get_to_str("key"), "value");
}

class RanksStore : public testing::Test {
 protected:
  c10::intrusive_ptr<c10d::Store> connect() const {
    return c10::make_intrusive<core::store::Client>(Address::resolve(kLoopback, port), secret,
                                                    Seconds(30));
  }

  const Secret secret = Secret::random();
  std::optional<core::store::Server> server{std::in_place, Address::resolve(kLoopback, 0), secret,
                                            Seconds(30)};
  const int port = server->port();
};

/// What the store answers to a seeded run of calls.
std::vector<std::string> answers_of(c10d::Store& store) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  const auto any_of = [&](std::initializer_list<std::string> words) {
    return std::data(words)[random() % words.size()];
  };
  std::vector<std::string> answers;
  for (int call = 0; call < 1000; ++call) {
    const std::string key = any_of({"a", "b"});
    const std::string value = any_of({"", "x", std::string("\0\xff", 2)});
    const std::string other = any_of({"", "x"});
    const std::string kind = any_of({"set", "append", "swap", "delete", "add"});
    if (kind == "set") store.set(key, value);
    if (kind == "append") store.append(key, core::store::to_bytes(value));
    if (kind == "swap") answers.push_back(store.compareSet(key, other, value));
    if (kind == "delete") answers.push_back(std::to_string(int{store.deleteKey(key)}));
    if (kind == "add") answers.push_back(std::to_string(store.add("sum", call - 600)));
    answers.push_back(store.check({key}) ? store.get_to_str(key) : "absent");
    answers.emplace_back(store.check({"a", "b"}) ? "both" : "not both");
  }
  answers.push_back(store.get_to_str("sum"));
  answers.push_back(std::to_string(store.getNumKeys()));
  return answers;
}

TEST_F(RanksStore, AnswersAsLibTorchsDoes) {
  Descriptor socket = Address::resolve(kLoopback, 0).bind();
  const auto free_port = static_cast<std::uint16_t>(Address::local_end(socket).port());
  c10d::TCPStore theirs(kLoopback, {.port = free_port,
                                    .isServer = true,
                                    .waitWorkers = false,
                                    .masterListenFd = socket.release()});
  EXPECT_EQ(answers_of(*connect()), answers_of(theirs));
}

TEST_F(RanksStore, WaitsForAKeyAndCarriesALargeValue) {
  const auto reader = connect();
  EXPECT_THROW(reader->wait({"key"}, std::chrono::milliseconds(50)), c10::DistStoreError);
  auto read = std::async(std::launch::async, [&] { return reader->get_to_str("key"); });
  const std::string large(20 << 20, 'x');
  const auto writer = reader->clone();
  writer->set("key", large);
  EXPECT_TRUE(read.get() == large);
}

TEST_F(RanksStore, SaysWhenItsServerHasGone) {
  const auto client = connect();
  server.reset();
  EXPECT_THROW(client->check({"key"}), c10::DistNetworkError);
}

TEST(Rendezvous, AStoreThatIsSuspendedEndsTheWait) {
  Descriptor socket = Address::resolve(kLoopback, 0).bind();
  core::Membership place{
      .rank = 1, .size = 2, .host = kLoopback, .port = Address::local_end(socket).port()};
  // It stays open, so that the abandoned thread stays asleep.
  ASSERT_EQ(::listen(socket.release(), 8), 0);
  for (const bool is_torchruns : {false, true}) {
    place.launcher_serves_store = is_torchruns;
    EXPECT_THAT([&] { core::Rendezvous(place, "test", "", std::identity(), Seconds(1)).summary(); },
                fails_with("has not answered for 1 s"));
  }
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

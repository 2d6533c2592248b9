#include "core/comm/rendezvous.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <numeric>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/fail.h"
#include "base/secret_file.h"
#include "core/comm/store/client.h"
#include "core/comm/store/server.h"
#include "core/comm/store/torchrun.h"
#include "core/comm/waiting.h"
#include "core/text.h"

namespace muster::core {
namespace {

constexpr const char* kAbsentKey = "absent";
constexpr const char* kOutcomeKey = "outcome";
constexpr const char* kReadersKey = "readers";
/// The others poll the list of those who are missing, so it must not grow with the job.
constexpr std::size_t kMaxAbsentNamed = 16;

/// An error, or else the summary.
using Outcome = std::pair<std::string, std::vector<std::string>>;

std::string card_key(int rank) { return fmt::format("card/{}", rank); }

/// Polls until `find_absent` finds nobody.
void await_arrivals(const std::function<std::vector<int>()>& find_absent, bool speaks,
                    Seconds timeout) {
  Deadline deadline(timeout);
  for (std::vector<int> absent; !(absent = find_absent()).empty(); deadline.nap(Seconds(0.1))) {
    if (deadline.has_run_out()) {
      fail(
          "rank {} did not arrive within {} s; every rank must make a muster::Accelerator. If it "
          "is only slow, raise --timeout",
          fmt::join(absent, ", "), timeout.count());
    }
    if (deadline.waited() > Seconds(30) && std::exchange(speaks, false)) {
      warn(fmt::format("waiting for rank {} to arrive", fmt::join(absent, ", ")));
    }
  }
}

bool is_one_machine(const Membership& membership) {
  return membership.local_size == membership.size ||
         Address::for_serving(membership.host, 0).is_loopback();
}

std::vector<std::string> collect_cards(store::Client& client, int ranks,
                                       const std::function<void(int)>& beckon, Seconds timeout) {
  std::vector<std::string> cards(static_cast<std::size_t>(ranks));
  std::vector<int> absent(cards.size());
  std::iota(absent.begin(), absent.end(), 0);
  const auto take_card = [&](int rank) {
    const auto theirs = client.find(card_key(rank));
    if (theirs) cards[static_cast<std::size_t>(rank)] = store::to_text(*theirs);
    return theirs.has_value();
  };
  const auto find_absent = [&] {
    const bool has_news = std::erase_if(absent, take_card) > 0;
    std::vector<int> named = absent;
    named.resize(std::min(named.size(), kMaxAbsentNamed));
    if (has_news && !absent.empty()) client.set(kAbsentKey, nlohmann::json::to_cbor(named));
    for (const int rank : absent) beckon(rank);
    return named;
  };
  await_arrivals(find_absent, /*speaks=*/true, timeout);
  return cards;
}

/// Each card starts with the name of its rank's back end.
Outcome judge(std::vector<std::string> cards, const std::string& backend,
              const Rendezvous::Summarise& summarise) try {
  for (std::size_t rank = 0; rank < cards.size(); ++rank) {
    const std::string theirs = cards[rank].substr(0, cards[rank].find(' '));
    if (theirs != backend) {
      fail(
          "rank 0 uses the {} back end, but rank {} uses {}; check that all machines have GPUs, "
          "or give --cpu",
          backend, rank, theirs);
    }
    cards[rank].erase(0, theirs.size() + 1);
  }
  return {"", summarise(std::move(cards))};
} catch (const Error& error) {
  return {error.what(), {}};
}

void publish_outcome(store::Client& client, const Outcome& outcome, int ranks) {
  client.set(kOutcomeKey, nlohmann::json::to_cbor(outcome));
  client.set(kAbsentKey, nlohmann::json::to_cbor(std::vector<int>()));
  if (outcome.first.empty()) return;
  // The store ends with this rank, and the others should fail for the true reason.
  Deadline deadline(Seconds(5));
  while (client.add(kReadersKey, 0) < ranks - 1 && !deadline.has_run_out()) {
    deadline.nap(Seconds(0.1));
  }
}

Outcome await_outcome(store::Client& client, Seconds timeout) {
  const auto find_absent = [&] {
    const auto absent = client.find(kAbsentKey);
    return absent ? nlohmann::json::from_cbor(*absent).get<std::vector<int>>() : std::vector{0};
  };
  await_arrivals(find_absent, /*speaks=*/false, timeout);
  auto outcome = nlohmann::json::from_cbor(client.get(kOutcomeKey)).get<Outcome>();
  if (!outcome.first.empty()) client.add(kReadersKey, 1);
  return outcome;
}

}  // namespace

Address meeting_place(const Membership& membership) {
  if (membership.host.empty()) {
    fail(
        "the ranks are on several machines, but nothing says where rank 0 is; set MASTER_ADDR to "
        "its machine for all of them, as in mpirun -x MASTER_ADDR=NAME");
  }
  return Address::resolve(membership.host, membership.port);
}

Secret job_secret(const Membership& membership) {
  const Secret given =
      membership.secret ? *membership.secret : secret_from_environment(is_one_machine(membership));
  // With the job's name, so that the same user's other jobs stay out too.
  return given.derive("the ranks of " + membership.run_id);
}

Rendezvous::Rendezvous(const Membership& membership, const std::string& backend,
                       const std::string& card, const Summarise& summarise, Seconds timeout)
    : timeout_(timeout), address_(meeting_place(membership)), secret_(job_secret(membership)) {
  Outcome outcome;
  try {
    const Beckon beckon = membership.launcher_serves_store ? meet_through_torchrun(membership)
                                                           : meet_at_the_port(membership);
    const auto client = c10::make_intrusive<store::Client>(address_, secret_, timeout_);
    client->set(card_key(membership.rank), backend + " " + card);
    if (membership.rank == 0) {
      outcome = judge(collect_cards(*client, membership.size, beckon, timeout), backend, summarise);
      publish_outcome(*client, outcome, membership.size);
    } else {
      outcome = await_outcome(*client, timeout);
    }
  } catch (const c10::Error& error) {
    let_the_culprit_fail_first();
    fail("rank {} could not meet the other ranks at {} port {}: {}", membership.rank,
         membership.host, membership.port, plain_message(error));
  }
  if (!outcome.first.empty()) throw Error(outcome.first);
  summary_ = std::move(outcome.second);
}

Rendezvous::~Rendezvous() = default;

void Rendezvous::stop_serving() { server_.reset(); }

Rendezvous::Beckon Rendezvous::meet_at_the_port(const Membership& membership) {
  if (membership.rank == 0) {
    server_ = std::make_unique<store::Server>(
        Address::for_serving(membership.host, membership.port), secret_, timeout_);
  } else {
    await_listener(membership);
  }
  return [](int /*rank*/) {};
}

Rendezvous::Beckon Rendezvous::meet_through_torchrun(const Membership& membership) {
  await_listener(membership);
  const auto torchrun = std::make_shared<const store::Torchrun>(membership, timeout_);
  const bool is_local = is_one_machine(membership);
  if (is_local) address_ = Address::resolve(kLoopback, 0);
  std::optional<int> port;
  if (membership.rank == 0) {
    // As torchrun's own store does, because the address may be one that only others can use.
    server_ = std::make_unique<store::Server>(is_local ? address_ : address_.all_interfaces(),
                                              secret_, timeout_);
    port = server_->port();
  } else {
    await_arrivals([&] { return (port = torchrun->port()) ? std::vector<int>() : std::vector{0}; },
                   membership.rank == 1, timeout_);
  }
  address_ = address_.with_port(*port);
  return [torchrun, port](int rank) { torchrun->tell_port(rank, *port); };
}

void Rendezvous::await_listener(const Membership& membership) const {
  await_arrivals(
      [&] { return address_.try_connect(Seconds(0.4)) ? std::vector<int>() : std::vector{0}; },
      membership.rank == 1, timeout_);
}

c10::intrusive_ptr<c10d::Store> Rendezvous::open_part(const std::string& name) const {
  // The watchdog of a collective can say more, so its time runs out first.
  const Seconds timeout = timeout_ + Seconds(10);
  return c10::make_intrusive<c10d::PrefixStore>(
      "part/" + name, c10::make_intrusive<store::Client>(address_, secret_, timeout));
}

}  // namespace muster::core

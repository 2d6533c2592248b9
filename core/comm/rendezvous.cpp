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
constexpr const char* kCardsKey = "cards";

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

Address meeting_place(const Membership& membership) {
  if (membership.host.empty()) {
    fail(
        "the ranks are on several machines, but nothing says where rank 0 is; set MASTER_ADDR to "
        "its machine for all of them, as in mpirun -x MASTER_ADDR=NAME");
  }
  return Address::resolve(membership.host, membership.port);
}

bool is_one_machine(const Membership& membership) {
  return membership.local_size == membership.size ||
         Address::for_serving(membership.host, 0).is_loopback();
}

}  // namespace

Rendezvous::Rendezvous(const Membership& membership, const std::string& backend,
                       const std::string& card, Seconds timeout)
    : timeout_(timeout),
      address_(meeting_place(membership)),
      // With the job's name, so that the same user's other jobs stay out too.
      secret_(secret_from_environment(is_one_machine(membership))
                  .derive("the ranks of " + membership.run_id)),
      cards_(static_cast<std::size_t>(membership.size)) {
  try {
    if (membership.launcher_serves_store) {
      meet_through_torchrun(membership, backend + " " + card);
    } else {
      meet_at_the_port(membership, backend + " " + card);
    }
  } catch (const c10::Error& error) {
    let_the_culprit_fail_first();
    fail("rank {} could not meet the other ranks at {} port {}: {}", membership.rank,
         membership.host, membership.port, plain_message(error));
  }
  for (std::size_t rank = 0; rank < cards_.size(); ++rank) {
    const std::string theirs = cards_[rank].substr(0, cards_[rank].find(' '));
    if (theirs != backend) {
      fail(
          "rank {} uses the {} back end, but rank {} uses {}; check that all machines have GPUs, "
          "or give --cpu",
          membership.rank, backend, rank, theirs);
    }
    cards_[rank].erase(0, theirs.size() + 1);
  }
}

Rendezvous::~Rendezvous() = default;

void Rendezvous::meet_at_the_port(const Membership& membership, const std::string& card) {
  if (membership.rank == 0) {
    server_ = std::make_unique<store::Server>(
        Address::for_serving(membership.host, membership.port), secret_, timeout_);
  } else {
    await_listener(membership);
  }
  exchange_cards(membership, card, [](int /*rank*/) {});
}

void Rendezvous::meet_through_torchrun(const Membership& membership, const std::string& card) {
  await_listener(membership);
  const store::Torchrun torchrun(membership, timeout_);
  const bool is_local = is_one_machine(membership);
  if (is_local) address_ = Address::resolve(kLoopback, 0);
  std::optional<int> port;
  if (membership.rank == 0) {
    // As torchrun's own store does, because the address may be one that only others can use.
    server_ = std::make_unique<store::Server>(is_local ? address_ : address_.all_interfaces(),
                                              secret_, timeout_);
    port = server_->port();
  } else {
    await_arrivals([&] { return (port = torchrun.port()) ? std::vector<int>() : std::vector{0}; },
                   membership.rank == 1, timeout_);
  }
  address_ = address_.with_port(*port);
  exchange_cards(membership, card, [&](int rank) {
    if (server_) torchrun.tell_port(rank, *port);
  });
}

void Rendezvous::await_listener(const Membership& membership) const {
  await_arrivals(
      [&] { return address_.try_connect(Seconds(0.4)) ? std::vector<int>() : std::vector{0}; },
      membership.rank == 1, timeout_);
}

void Rendezvous::exchange_cards(const Membership& membership, const std::string& card,
                                const std::function<void(int)>& beckon) {
  const auto key_of = [](int rank) { return fmt::format("card/{}", rank); };
  const auto client = c10::make_intrusive<store::Client>(address_, secret_, timeout_);
  client->set(key_of(membership.rank), card);
  // Rank 0 collects them, so that the store's requests grow with the ranks and not with their
  // square.
  if (membership.rank != 0) {
    const auto find_absent = [&] {
      const auto absent = client->find(kAbsentKey);
      return absent ? nlohmann::json::from_cbor(*absent).get<std::vector<int>>() : std::vector{0};
    };
    await_arrivals(find_absent, /*speaks=*/false, timeout_);
    nlohmann::json::from_cbor(client->get(kCardsKey)).get_to(cards_);
    return;
  }
  std::vector<int> absent(cards_.size());
  std::iota(absent.begin(), absent.end(), 0);
  const auto take_card = [&](int rank) {
    const auto theirs = client->find(key_of(rank));
    if (theirs) cards_[static_cast<std::size_t>(rank)] = store::to_text(*theirs);
    return theirs.has_value();
  };
  await_arrivals(
      [&] {
        const bool has_news = std::erase_if(absent, take_card) > 0;
        if (absent.empty()) client->set(kCardsKey, nlohmann::json::to_cbor(cards_));
        if (has_news) client->set(kAbsentKey, nlohmann::json::to_cbor(absent));
        for (const int rank : absent) beckon(rank);
        return absent;
      },
      /*speaks=*/true, timeout_);
}

c10::intrusive_ptr<c10d::Store> Rendezvous::open_part(const std::string& name) const {
  // The watchdog of a collective can say more, so its time runs out first.
  const Seconds timeout = timeout_ + Seconds(10);
  return c10::make_intrusive<c10d::PrefixStore>(
      "part/" + name, c10::make_intrusive<store::Client>(address_, secret_, timeout));
}

}  // namespace muster::core

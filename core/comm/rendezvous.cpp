#include "core/comm/rendezvous.h"

#include <c10/util/Logging.h>
#include <c10/util/ScopeExit.h>

#include <fmt/ranges.h>
#include <sys/resource.h>

#include <future>
#include <numeric>
#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "core/comm/waiting.h"
#include "core/text.h"
#include "settings/fail.h"

// Note [A store that outlives its ranks]
// torchrun's store keeps the keys of ranks that it has restarted, and each of its agents counts
// restarts for itself, so no variable tells one attempt from the last. There, rank 0 makes up a
// prefix. Each other rank leaves a random token, and finds the prefix under that.
namespace muster::core {
namespace {

std::string random_token() {
  std::random_device random;
  return fmt::format("muster/{:08x}{:08x}/", random(), random());
}

std::string token_key(const Membership& job, int rank) {
  return fmt::format("muster/{}/token/{}", job.run_id, rank);
}

/// The server has several connections for each rank, and the usual soft limit is 1024.
void allow_many_connections() {
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, rlim_t{1} << 16));
    ::setrlimit(RLIMIT_NOFILE, &limit);
  }
}

/// Polls until `find_absent` finds nobody.
void await_arrivals(const std::function<std::vector<int>()>& find_absent, bool speaks,
                    Seconds timeout) {
  Patience patience(timeout);
  for (std::vector<int> absent; !(absent = find_absent()).empty(); patience.nap(Seconds(0.1))) {
    if (patience.has_run_out()) {
      fail(
          "rank {} did not arrive within {} s; every rank must make a muster::Accelerator. If it "
          "is only slow, raise --timeout",
          fmt::join(absent, ", "), timeout.count());
    }
    if (patience.waited() > Seconds(30) && std::exchange(speaks, false)) {
      notice(fmt::format("waiting for rank {} to arrive", fmt::join(absent, ", ")));
    }
  }
}

/// The store's time-out does not cover a server that has stopped answering, and nothing can call a
/// thread back out of it. So `ask` runs on one that may be abandoned, and must own all that it
/// uses.
template <std::invocable Ask>
std::invoke_result_t<Ask> answer_to(Ask ask, Seconds timeout) {
  std::packaged_task<std::invoke_result_t<Ask>()> task(std::move(ask));
  auto answer = task.get_future();
  std::jthread asker(std::move(task));
  for (Patience patience(timeout); answer.wait_for(Seconds(0.1)) != std::future_status::ready;) {
    if (!patience.has_run_out()) continue;
    asker.detach();
    fail(
        "the store where the ranks meet has not answered for {} s; rank 0 is suspended, or its "
        "machine is down",
        timeout.count());
  }
  return answer.get();
}

c10::intrusive_ptr<c10d::Store> connect_to_store(const std::string& host,
                                                 const c10d::TCPStoreOptions& options) {
  return answer_to([=] { return c10::make_intrusive<c10d::TCPStore>(host, options); },
                   options.timeout);
}

c10::intrusive_ptr<c10d::Store> open_store(const Membership& membership, Seconds timeout) {
  if (membership.host.empty()) {
    fail(
        "the ranks are on several machines, but nothing says where rank 0 is; set MASTER_ADDR to "
        "its machine for all of them, as in mpirun -x MASTER_ADDR=NAME");
  }
  const Address address = Address::resolve(membership.host, membership.port);
  c10d::TCPStoreOptions options{.port = static_cast<std::uint16_t>(membership.port),
                                .waitWorkers = false,
                                .timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout)};
  if (membership.rank == 0 && !membership.launcher_serves_store) {
    allow_many_connections();
    // Left to bind a socket itself, the store would listen on every interface.
    options.isServer = true;
    options.masterListenFd =
        Address::for_serving(membership.host, membership.port).bind().release();
  } else {
    // Polled here, because the store's own retries are up to a second apart.
    await_arrivals(
        [&] { return address.try_connect(Seconds(0.4)) ? std::vector<int>() : std::vector{0}; },
        membership.rank == 1, timeout);
  }
  return connect_to_store(address.host(), options);
}

}  // namespace

Rendezvous::Rendezvous(const Membership& membership, const std::string& backend,
                       const std::string& card, Seconds timeout)
    : prefix_(fmt::format("muster/{}/", membership.run_id)),
      cards_(static_cast<std::size_t>(membership.size)) {
  // The store logs a stack dump with each exception that it throws.
  constexpr int kFatalOnly = 3;
  const auto restore_logging =
      c10::make_scope_exit([level = std::exchange(FLAGS_caffe2_log_level, kFatalOnly)] {
        FLAGS_caffe2_log_level = level;
      });
  try {
    store_ = open_store(membership, timeout);
    if (membership.launcher_serves_store) ask_for_prefix(membership, timeout);
    store_->set(prefix_ + std::to_string(membership.rank), backend + " " + card);
    collect_cards(membership, timeout);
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

void Rendezvous::ask_for_prefix(const Membership& membership, Seconds timeout) {
  const int rank = membership.rank;
  prefix_ = random_token();
  if (rank == 0) return;
  store_->set(token_key(membership, rank), prefix_);
  const auto take_answer = [&] {
    const auto answer = look_up(prefix_);
    if (!answer) return std::vector{0};
    prefix_ = *answer;
    return std::vector<int>();
  };
  await_arrivals(take_answer, rank == 1, timeout);
}

std::optional<std::string> Rendezvous::look_up(const std::string& key) const {
  return answer_to(
      [store = store_, key] {
        return store->check({key}) ? std::optional(store->get_to_str(key)) : std::nullopt;
      },
      store_->getTimeout());
}

void Rendezvous::answer_with_prefix(const std::string& key) const {
  if (const auto token = look_up(key)) store_->set(*token, prefix_);
}

void Rendezvous::collect_cards(const Membership& membership, Seconds timeout) {
  const int rank = membership.rank;
  std::vector<int> absent(cards_.size());
  std::iota(absent.begin(), absent.end(), 0);
  const auto take_card = [&](int peer) {
    const auto card = look_up(prefix_ + std::to_string(peer));
    if (!card) {
      if (rank == 0 && membership.launcher_serves_store) {
        answer_with_prefix(token_key(membership, peer));
      }
      return false;
    }
    cards_[static_cast<std::size_t>(peer)] = *card;
    return true;
  };
  await_arrivals(
      [&] {
        std::erase_if(absent, take_card);
        return absent;
      },
      rank == 0, timeout);
}

c10::intrusive_ptr<c10d::Store> Rendezvous::open_part(const std::string& name) const {
  const auto& store = dynamic_cast<const c10d::TCPStore&>(*store_);
  const c10d::TCPStoreOptions options{
      .port = store.getPort(), .waitWorkers = false, .timeout = store.getTimeout()};
  return c10::make_intrusive<c10d::PrefixStore>(prefix_ + name,
                                                connect_to_store(store.getHost(), options));
}

}  // namespace muster::core

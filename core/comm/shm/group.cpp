#include "core/comm/shm/group.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <fstream>

#include "core/comm/waiting.h"
#include "settings/fail.h"

namespace muster::core::shm {
namespace {

using Clock = std::chrono::steady_clock;

/// Ranks may outnumber cores, so a waiting rank spins only this long before it sleeps.
constexpr std::chrono::microseconds kSpin{30};
/// How often a sleeping rank checks that the one it waits for is alive.
constexpr std::chrono::milliseconds kNap{50};

void futex(std::atomic<std::uint32_t>& word, int operation, std::uint32_t value,
           const timespec* timeout = nullptr) {
  ::syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

/// Machines of a cluster can have one name, and containers on a machine have one boot.
std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return fmt::format("{} {}", host_name(), boot);
}

void require_one_machine(const std::vector<std::string>& cards) {
  const auto machine_of = [&](std::size_t rank) {
    return cards[rank].substr(0, cards[rank].find('\n'));
  };
  const auto name_of = [&](std::size_t rank) {
    return cards[rank].substr(0, cards[rank].find(' '));
  };
  for (std::size_t rank = 1; rank < cards.size(); ++rank) {
    if (machine_of(rank) == machine_of(0)) continue;
    fail(
        "rank 0 is on {} and rank {} on another machine, {}, but CPU ranks on different machines "
        "need MPI. List the machines in a file, and run on one of them: muster launch --backend "
        "mpi --mpirun-hostfile FILE. Under Slurm, use muster launch --backend mpi without srun, or "
        "srun --mpi=pmix without muster launch",
        name_of(0), rank, name_of(rank));
  }
}

}  // namespace

/// Fresh shared memory is zeros, which is this struct's starting state.
struct Group::Header {
  struct Announcement {
    std::size_t hash;
    std::optional<std::size_t> offset;
    std::array<char, 1000> description;
  };

  alignas(64) std::atomic<std::uint32_t> arrivals;
  std::atomic<std::uint32_t> sleepers;
  /// Used in turn: a rank can be one operation ahead of a rank that is still reading.
  alignas(64) std::array<Announcement, 2> announcements;
};

Group::Group(const Membership& membership, Seconds timeout)
    : rank_(membership.rank), size_(membership.size), timeout_(timeout) {
  static_assert(sizeof(Header) <= kHeaderBytes);
  Segment own = Segment::create(size_);
  const Rendezvous rendezvous(membership, "shm", machine_identity() + "\n" + own.card(), timeout);
  require_one_machine(rendezvous.cards());
  const auto open_peers = [&](int first, int end) {
    for (int rank = first; rank < end; ++rank) {
      const std::string& card = rendezvous.cards()[static_cast<std::size_t>(rank)];
      segments_.push_back(Segment::open(card.substr(card.find('\n') + 1), rank));
    }
  };
  open_peers(0, rank_);
  segments_.push_back(std::move(own));
  open_peers(rank_ + 1, size_);
  begin("meeting the other ranks", std::nullopt);
}

std::vector<std::optional<std::size_t>> Group::begin(std::string description,
                                                     std::optional<std::size_t> offset) {
  description_ = std::move(description);
  const std::size_t slot = operations_++ % 2;
  Header::Announcement& own = header(rank_).announcements[slot];
  own.hash = std::hash<std::string>{}(description_);
  own.offset = offset;
  own.description[description_.copy(own.description.data(), own.description.size() - 1)] = '\0';
  synchronise();

  std::vector<std::optional<std::size_t>> offsets;
  for (int rank = 0; rank < size_; ++rank) {
    const Header::Announcement& theirs = header(rank).announcements[slot];
    if (theirs.hash != own.hash) fail_disagreeing(slot);
    offsets.push_back(theirs.offset);
  }
  return offsets;
}

void Group::synchronise() {
  Header& own = header(rank_);
  own.arrivals = ++arrivals_;
  if (own.sleepers > 0) futex(own.arrivals, FUTEX_WAKE, INT_MAX);
  for (int rank = 0; rank < size_; ++rank) {
    if (!has_arrived(rank)) wait_for(rank);
  }
}

Group::Header& Group::header(int rank) const {
  return *reinterpret_cast<Header*>(segment(rank).data());
}

// A rank is at most one arrival behind, or one ahead.
bool Group::has_arrived(int rank) const { return header(rank).arrivals != arrivals_ - 1; }

void Group::wait_for(int rank) const {
  for (const auto start = Clock::now(); Clock::now() - start < kSpin;) {
    if (has_arrived(rank)) return;
  }
  Header& peer = header(rank);
  constexpr timespec kNapLength{0, std::chrono::nanoseconds(kNap).count()};
  for (Patience patience(timeout_); !patience.has_run_out();) {
    ++peer.sleepers;
    futex(peer.arrivals, FUTEX_WAIT, arrivals_ - 1, &kNapLength);
    --peer.sleepers;
    if (has_arrived(rank)) return;
    if (!segment(rank).owner_is_alive() && !has_arrived(rank)) {
      fail_peer_ended(rank, rank_, description_);
    }
  }
  std::vector<int> absent;
  for (int other = 0; other < size_; ++other) {
    if (!has_arrived(other)) absent.push_back(other);
  }
  fail_timed_out(absent, rank_, timeout_, description_);
}

void Group::fail_disagreeing(std::size_t slot) const {
  std::map<int, std::string> calls;
  for (int rank = 0; rank < size_; ++rank) {
    calls[rank] = header(rank).announcements[slot].description.data();
  }
  fail_out_of_step(calls);
}

}  // namespace muster::core::shm

#include "core/comm/shm/peers.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>

#include "base/fail.h"
#include "base/memory.h"
#include "core/comm/waiting.h"

namespace muster::core::shm {
namespace {

using Clock = std::chrono::steady_clock;

/// A waiting rank spins this long before it sleeps, unless the ranks outnumber the processors.
constexpr std::chrono::microseconds kSpin{30};
/// How often a sleeping rank checks that the one it waits for is alive.
constexpr std::chrono::milliseconds kNap{50};

void futex(std::atomic<std::uint32_t>& word, int operation, std::uint32_t value,
           const timespec* timeout = nullptr) {
  ::syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

}  // namespace

struct Peers::Announcement {
  std::size_t hash;
  std::optional<std::size_t> offset;
  std::array<char, 1000> description;
};

/// Fresh shared memory is zeros, which is this struct's starting state.
struct Peers::Link {
  alignas(64) std::atomic<std::uint32_t> arrivals;
  std::atomic<std::uint32_t> sleepers;
  /// Used in turn: a rank can be one operation ahead of a rank that is still reading.
  alignas(64) std::array<Announcement, 2> announcements;
};

Peers::Peers(int rank, Segment own, const std::vector<std::string>& cards, Seconds timeout)
    : rank_(rank), timeout_(timeout), segments_(cards.size()), operations_(cards.size()) {
  if (own.size() <= header_bytes()) fail("`ulimit -f` leaves no room for shared memory; raise it");
  segments_[rank] = std::make_unique<Segment>(std::move(own));
  for (int peer = 0; peer < std::ssize(cards); ++peer) {
    if (peer == rank || cards[peer].empty()) continue;
    segments_[peer] = std::make_unique<Segment>(Segment::open(cards[peer], peer));
    ++local_size_;
  }
}

std::size_t Peers::header_bytes() const { return whole_pages(segments_.size() * sizeof(Link)); }

std::vector<std::optional<std::size_t>> Peers::begin(const Members& members,
                                                     std::string description,
                                                     std::optional<std::size_t> offset) {
  members_ = &members;
  description_ = std::move(description);
  const std::size_t hash = std::hash<std::string>{}(description_);
  for (const int peer : members.ranks) {
    ++operations_[peer];
    Announcement& own = announcement(rank_, peer);
    own.hash = hash;
    own.offset = offset;
    own.description[description_.copy(own.description.data(), own.description.size() - 1)] = '\0';
  }
  synchronise();
  require_same_operation();

  std::vector<std::optional<std::size_t>> offsets;
  offsets.reserve(members.ranks.size());
  for (const int peer : members.ranks) offsets.push_back(announcement(peer, rank_).offset);
  return offsets;
}

void Peers::synchronise() {
  for (const int peer : members_->ranks) {
    Link& own = link(rank_, peer);
    ++own.arrivals;
    if (own.sleepers > 0) futex(own.arrivals, FUTEX_WAKE, INT_MAX);
  }
  for (const int peer : members_->ranks) {
    if (!has_arrived(peer)) wait_for(peer);
  }
}

Peers::Link& Peers::link(int from, int to) const {
  return reinterpret_cast<Link*>(segment(from).data())[to];
}

Peers::Announcement& Peers::announcement(int from, int to) const {
  return link(from, to).announcements[operations_[from == rank_ ? to : from] % 2];
}

// A rank is at most one arrival behind, or one ahead.
bool Peers::has_arrived(int peer) const {
  return link(peer, rank_).arrivals != link(rank_, peer).arrivals - 1;
}

void Peers::wait_for(int peer) const {
  static const auto processors = ::sysconf(_SC_NPROCESSORS_ONLN);
  for (const auto start = Clock::now();
       local_size_ <= processors && Clock::now() - start < kSpin;) {
    if (has_arrived(peer)) return;
  }
  Link& theirs = link(peer, rank_);
  constexpr timespec kNapLength{0, std::chrono::nanoseconds(kNap).count()};
  for (Deadline deadline(timeout_); !deadline.has_run_out();) {
    ++theirs.sleepers;
    futex(theirs.arrivals, FUTEX_WAIT, link(rank_, peer).arrivals - 1, &kNapLength);
    --theirs.sleepers;
    if (has_arrived(peer)) return;
    const bool has_ended = !segment(peer).owner_is_alive() && !has_arrived(peer);
    if (has_ended || deadline.waited() > kWaitForAllCalls) require_same_operation();
    if (has_ended) fail_peer_ended(peer, rank_, description_);
  }
  std::vector<int> absent = members_->ranks;
  std::erase_if(absent, [&](int other) { return has_arrived(other); });
  fail_timed_out(absent, rank_, timeout_, description_);
}

void Peers::require_same_operation() const {
  const auto differs = [&](int peer) {
    return has_arrived(peer) && announcement(peer, rank_).hash != announcement(rank_, rank_).hash;
  };
  if (std::ranges::none_of(members_->ranks, differs)) return;
  std::map<int, std::string> calls;
  for (const int peer : members_->ranks) {
    if (has_arrived(peer)) calls[peer] = announcement(peer, rank_).description.data();
  }
  fail_out_of_step(calls);
}

}  // namespace muster::core::shm

#include "core/comm/shm/group.h"

#include <fmt/ranges.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <thread>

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
  Segment own = Segment::create();
  const Rendezvous rendezvous(membership, own.card(), timeout);
  const auto open_peers = [&](int first, int end) {
    for (int rank = first; rank < end; ++rank) {
      segments_.push_back(Segment::open(rendezvous.cards()[static_cast<std::size_t>(rank)], rank));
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
  for (Seconds waited{0};;) {
    const auto start = Clock::now();
    ++peer.sleepers;
    futex(peer.arrivals, FUTEX_WAIT, arrivals_ - 1, &kNapLength);
    --peer.sleepers;
    if (has_arrived(rank)) return;
    if (!segment(rank).owner_is_alive() && !has_arrived(rank)) {
      std::this_thread::sleep_for(kBystanderDelay);
      fail("rank {} ended while rank {} was waiting for it, in: {}. All ranks must make this call",
           rank, rank_, description_);
    }
    // A much longer nap means that this rank was suspended too, which is not the other's fault.
    waited += std::min<Seconds>(Clock::now() - start, 2 * kNap);
    if (waited > timeout_) fail_timed_out();
  }
}

void Group::fail_timed_out() const {
  std::vector<int> absent;
  for (int rank = 0; rank < size_; ++rank) {
    if (!has_arrived(rank)) absent.push_back(rank);
  }
  fail(
      "rank {} waited {} s for rank {}, in: {}. All ranks must make this call; if one is only "
      "slow, raise --timeout",
      rank_, timeout_.count(), fmt::join(absent, ", "), description_);
}

void Group::fail_disagreeing(std::size_t slot) const {
  std::string table;
  for (int rank = 0; rank < size_; ++rank) {
    table +=
        fmt::format("  rank {}: {}\n", rank, header(rank).announcements[slot].description.data());
  }
  fail(
      "the ranks are out of step:\n{}All ranks must make the same collective calls, in the same "
      "order and with the same shapes. Under FSDP that includes using the same units.",
      table);
}

}  // namespace muster::core::shm

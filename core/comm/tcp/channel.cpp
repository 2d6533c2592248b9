#include "core/comm/tcp/channel.h"

#include "base/fail.h"
#include "core/comm/waiting.h"

namespace muster::core::tcp {
namespace {

using std::chrono::milliseconds;

constexpr std::string_view kLeaving = "ending";
constexpr milliseconds kNap{50};
/// The last messages of a peer come over another connection than the news of its end.
constexpr Seconds kTimeForLastMessages{0.2};

}  // namespace

void Channel::announce(const std::vector<int>& peers, const std::string& description) {
  description_ = description;
  for (const int peer : peers) send(peer, std::as_bytes(std::span(description_)));
}

void Channel::await_announcements(const std::vector<int>& peers,
                                  const std::vector<int>& neighbours) {
  const auto look = [&](Seconds waited) {
    for (const int peer : peers) {
      require_reachable(peer);
      const auto& inbox = sockets_.inbox(peer);
      if (!inbox.empty() && inbox.front().to_string_view() == kLeaving) {
        fail_peer_ended(peer, rank_, description_);
      }
    }
    if (waited > kWaitForAllCalls) require_same_operation(peers, neighbours);
  };
  await(peers, look);
  look(Seconds::max());
  for (const int peer : peers) sockets_.inbox(peer).pop_front();
}

void Channel::require_same_operation(const std::vector<int>& peers,
                                     const std::vector<int>& neighbours) {
  const auto differs = [&](int peer) {
    const auto& inbox = sockets_.inbox(peer);
    return !inbox.empty() && inbox.front().to_string_view() != description_;
  };
  if (std::ranges::none_of(peers, differs)) return;
  std::map<int, std::string> calls;
  for (const int neighbour : neighbours) calls[neighbour] = description_;
  for (const int peer : peers) {
    if (!sockets_.inbox(peer).empty()) calls[peer] = sockets_.inbox(peer).front().to_string();
  }
  fail_out_of_step(calls);
}

// A peer that has announced anything is done with the last operation.
void Channel::leave(const std::vector<int>& peers) {
  for (const int peer : peers) sockets_.try_send(peer, std::as_bytes(std::span(kLeaving)));
  const auto is_busy = [&](int peer) {
    return sockets_.inbox(peer).empty() && sockets_.state(peer) == Sockets::State::kOpen;
  };
  for (Deadline deadline(timeout_); std::ranges::any_of(peers, is_busy); sockets_.poll(kNap)) {
    if (deadline.has_run_out()) break;
  }
  sockets_.flush_on_close();
}

void Channel::send(int peer, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  // Polling lets a peer go on that is itself waiting for room.
  for (Deadline deadline(timeout_); !sockets_.try_send(peer, bytes);
       sockets_.poll(milliseconds(1))) {
    require_reachable(peer);
    if (sockets_.state(peer) == Sockets::State::kClosed) fail_peer_ended(peer, rank_, description_);
    if (deadline.has_run_out()) fail_timed_out({peer}, rank_, timeout_, description_);
  }
}

void Channel::receive(int peer, Bytes bytes) {
  if (bytes.empty()) return;
  await({peer});
  auto& inbox = sockets_.inbox(peer);
  if (inbox.front().size() != bytes.size()) {
    fail("rank {} sent {} bytes to rank {}, which expected {}, in: {}", peer, inbox.front().size(),
         rank_, bytes.size(), description_);
  }
  std::copy_n(inbox.front().data<std::byte>(), bytes.size(), bytes.data());
  inbox.pop_front();
}

void Channel::await(const std::vector<int>& peers, const std::function<void(Seconds)>& look) {
  std::vector<int> absent = peers;
  std::map<int, Seconds> closed_at;
  for (Deadline deadline(timeout_);; sockets_.poll(kNap)) {
    std::erase_if(absent, [&](int peer) { return !sockets_.inbox(peer).empty(); });
    if (absent.empty()) return;
    if (deadline.has_run_out()) fail_timed_out(absent, rank_, timeout_, description_);
    if (look) look(deadline.waited());
    for (const int peer : absent) {
      if (sockets_.state(peer) == Sockets::State::kOpen) continue;
      const Seconds since = closed_at.try_emplace(peer, deadline.waited()).first->second;
      if (deadline.waited() > since + kTimeForLastMessages) {
        fail_peer_ended(peer, rank_, description_);
      }
    }
  }
}

void Channel::require_reachable(int peer) const {
  if (sockets_.state(peer) != Sockets::State::kUnreachable) return;
  let_the_culprit_fail_first();
  fail(
      "rank {} cannot reach rank {} at {}, the address from which that one reaches rank 0. Unless "
      "it has ended, check the routes and any firewall, or name rank 0's machine by its address on "
      "a network that joins them all",
      rank_, peer, sockets_.endpoint(peer));
}

}  // namespace muster::core::tcp

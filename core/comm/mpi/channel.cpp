#include "core/comm/mpi/channel.h"

#include <array>
#include <set>

#include "base/fail.h"
#include "core/comm/waiting.h"

namespace muster::core::mpi {
namespace {

constexpr std::size_t kAnnouncementBytes = 1024;
constexpr std::string_view kLeaving = "ending";
/// One tag is enough, because the messages of a pair of ranks keep their order.
constexpr int kTag = 0;

}  // namespace

void check(int code, const std::string& call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING + 1> text{};
  int size = 0;
  MPI_Error_string(code, text.data(), &size);
  let_the_culprit_fail_first();
  fail("MPI failed, in: {}: {}. Another rank or the network may have failed", call, text.data());
}

void Channel::begin(const Members& members, const std::string& description) {
  announce(members, description);
  const auto look = [&](bool is_long) {
    for (int peer = 0; peer < size(); ++peer) {
      if (heard_from(peer) == kLeaving) {
        fail_peer_ended(members.ranks[peer], world_->own, description_);
      }
    }
    if (is_long) require_same_operation();
  };
  if (!poll(timeout_, look)) fail_waiting();
  require_same_operation();
}

void Channel::require_same_operation() const {
  const auto is_heard = [&](int peer) { return !heard_from(peer).empty(); };
  for (int peer = 0; peer < size(); ++peer) {
    if (!is_heard(peer) || heard_from(peer) == heard_from(rank())) continue;
    std::map<int, std::string> calls;
    for (int other = 0; other < size(); ++other) {
      if (is_heard(other)) calls[members_->ranks[other]] = heard_from(other);
    }
    fail_out_of_step(calls);
  }
}

bool Channel::leave(Seconds timeout) {
  announce(*world_, std::string(kLeaving));
  bool all_leave = poll(timeout, [](bool /*is_long*/) {});
  cancel();
  for (int peer = 0; peer < size(); ++peer) all_leave = all_leave && heard_from(peer) == kLeaving;
  return all_leave;
}

void Channel::announce(const Members& members, const std::string& description) {
  members_ = &members;
  description_ = description;
  std::string text = description;
  if (text.size() >= kAnnouncementBytes) {
    text = fmt::format("{:.200}... ({:x})", description, std::hash<std::string>{}(description));
  }
  announcements_.assign(static_cast<std::size_t>(size()) * kAnnouncementBytes, '\0');
  const auto part_of = [&](int peer) {
    return std::span(announcements_)
        .subspan(static_cast<std::size_t>(peer) * kAnnouncementBytes, kAnnouncementBytes);
  };
  text.copy(part_of(rank()).data(), text.size());
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    receive(peer, std::as_writable_bytes(part_of(peer)));
    send(peer, std::as_bytes(part_of(rank()).first(text.size())));
  }
}

std::string_view Channel::heard_from(int peer) const {
  return &announcements_[static_cast<std::size_t>(peer) * kAnnouncementBytes];
}

void Channel::send(int peer, std::span<const std::byte> bytes) {
  tags_.push_back({members_->ranks[peer], false});
  check(MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, members_->ranks[peer],
                  kTag, comm_, &requests_.emplace_back(MPI_REQUEST_NULL)),
        description_);
}

void Channel::receive(int peer, std::span<std::byte> bytes) {
  tags_.push_back({members_->ranks[peer], true});
  check(MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, members_->ranks[peer],
                  kTag, comm_, &requests_.emplace_back(MPI_REQUEST_NULL)),
        description_);
}

void Channel::cancel() {
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    if (requests_[i] == MPI_REQUEST_NULL) continue;
    if (tags_[i].is_receive) MPI_Cancel(&requests_[i]);
    MPI_Request_free(&requests_[i]);
  }
  requests_.clear();
  tags_.clear();
}

void Channel::finish_round() {
  if (!poll(timeout_, [](bool /*is_long*/) {})) fail_waiting();
}

// MPI moves data only inside its calls, so this loop is also what makes a collective progress.
bool Channel::poll(Seconds timeout, const std::function<void(bool)>& look) {
  std::vector<int> finished(requests_.size());
  for (Deadline deadline(timeout); !deadline.has_run_out();) {
    int count = MPI_UNDEFINED;
    if (!requests_.empty()) {
      check(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                         finished.data(), MPI_STATUSES_IGNORE),
            description_);
    }
    if (count == MPI_UNDEFINED) {
      requests_.clear();
      tags_.clear();
      return true;
    }
    const bool is_long = deadline.waited() > kWaitForAllCalls;
    if (count > 0 || is_long) look(is_long);
    if (count == 0) deadline.nap(std::chrono::milliseconds(1));
  }
  return false;
}

void Channel::fail_waiting() const {
  std::set<int> absent;
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    if (requests_[i] != MPI_REQUEST_NULL) absent.insert(tags_[i].peer);
  }
  fail_timed_out({absent.begin(), absent.end()}, world_->own, timeout_, description_);
}

}  // namespace muster::core::mpi

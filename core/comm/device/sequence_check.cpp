#include "core/comm/device/sequence_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "core/comm/fingerprint.h"
#include "core/comm/waiting.h"

namespace muster::core::device {
namespace {

constexpr const char* kLeftKey = "left";

std::string position_key(int rank) { return fmt::format("rank/{}", rank); }

std::string call_key(const char* kind, const Call& call) {
  return fmt::format("{}/{}/{}", kind, call.members->name, call.number());
}

}  // namespace

CallHistory::Match CallHistory::add(const std::string& description) {
  // Calls that never come again, as those that load a model, must not pile up.
  constexpr std::size_t kMaxRemembered = std::size_t{1} << 16;
  if (successors_.size() == kMaxRemembered) successors_.clear();
  const std::uint64_t call = fingerprint_of(std::vector{description});
  const auto [known, is_new] = successors_.try_emplace(fingerprint_of(recent_), call);
  std::ranges::rotate(recent_, std::next(recent_.begin()));
  recent_.back() = call;
  if (is_new) return Match::kNew;
  return std::exchange(known->second, call) == call ? Match::kExpected : Match::kUnexpected;
}

SequenceCheck::SequenceCheck(const Rendezvous& rendezvous, int rank)
    : store_(rendezvous.open_part("sequence")), rank_(rank) {}

SequenceCheck::~SequenceCheck() = default;

void SequenceCheck::enter(const Call& call, const std::function<void()>& poll) {
  if (call.match == CallHistory::Match::kExpected) return;
  const std::string first =
      store_->compareSet(call_key("call", call), "", fmt::format("{} {}", rank_, call.description));
  const std::string theirs = first.substr(first.find(' ') + 1);
  if (theirs != call.description) {
    fail_out_of_step({{std::stoi(first), theirs}, {rank_, call.description}});
  }
  if (call.match == CallHistory::Match::kNew) return;
  const std::string arrivals = call_key("arrivals", call);
  Deadline deadline(Seconds::max());
  for (std::int64_t count = store_->add(arrivals, 1);
       count < call.members->size() && !deadline.has_run_out(); count = store_->add(arrivals, 0)) {
    poll();
    deadline.nap(std::chrono::milliseconds(20));
  }
}

void SequenceCheck::forget(const Call& call) {
  store_->deleteKey(call_key("call", call));
  if (call.match == CallHistory::Match::kUnexpected) store_->deleteKey(call_key("arrivals", call));
}

void SequenceCheck::publish(const Position& position) {
  const nlohmann::json record = nlohmann::json::array(
      {position.counts, position.has_left, position.group, position.ranks, position.description});
  store_->set(position_key(rank_), nlohmann::json::to_cbor(record));
}

std::vector<SequenceCheck::Position> SequenceCheck::compare_positions(const Call& call) {
  publish({.counts = call.counts,
           .group = call.members->name,
           .ranks = call.members->ranks,
           .description = call.description});
  std::vector<Position> all;
  for (const int rank : call.members->ranks) {
    Position& position = all.emplace_back();
    if (!store_->check({position_key(rank)})) continue;
    const nlohmann::json record = nlohmann::json::from_cbor(store_->get(position_key(rank)));
    record.at(0).get_to(position.counts);
    record.at(1).get_to(position.has_left);
    record.at(2).get_to(position.group);
    record.at(3).get_to(position.ranks);
    record.at(4).get_to(position.description);
  }
  return all;
}

void SequenceCheck::leave(const CallCounts& counts) try {
  publish({.counts = counts, .has_left = true});
  store_->add(kLeftKey, 1);
} catch (const c10::Error&) {
  return;  // The store has left with rank 0, so nobody can ask any more.
}

int SequenceCheck::count_left() { return static_cast<int>(store_->add(kLeftKey, 0)); }

}  // namespace muster::core::device

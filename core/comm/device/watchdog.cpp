#include "core/comm/device/watchdog.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include "base/fail.h"
#include "core/comm/waiting.h"
#include "core/text.h"

namespace muster::core::device {
namespace {

constexpr std::chrono::milliseconds kPatrolPause{20};
constexpr Seconds kQueryPause{0.5};
constexpr Seconds kLongestAbort{5};

}  // namespace

void move_this_thread_to(c10::Device device) {
  c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
}

Watchdog::Watchdog(Backends& backends, c10::Device device, const Rendezvous& rendezvous, int rank,
                   Seconds timeout)
    : backends_(backends),
      rank_(rank),
      timeout_(timeout),
      sequence_(rendezvous, rank),
      thread_([this, device](const std::stop_token& stop) {
        move_this_thread_to(device);
        patrol(stop);
      }) {}

void Watchdog::watch(std::shared_ptr<WorkItem> item) {
  const std::scoped_lock lock(mutex_);
  items_.push_back(std::move(item));
}

void Watchdog::raise(std::exception_ptr error) {
  {
    const std::scoped_lock lock(mutex_);
    if (failure_) return;
    failure_ = std::move(error);
  }
  const auto tell = c10::make_scope_exit([&] { aborted_.set_value(); });
  const std::future<void> aborting = std::async(std::launch::async, [this] { backends_.abort(); });
  for (Deadline deadline(timeout_ + kLongestAbort);
       aborting.wait_for(kPatrolPause) != std::future_status::ready;) {
    if (deadline.has_run_out() && !has_thrown_) end_stuck_rank();
  }
}

void Watchdog::abort_and_stop() {
  raise(std::make_exception_ptr(Error("the ranks of this muster::World have parted")));
  thread_.request_stop();
}

void Watchdog::end_stuck_rank() try { pass_on_failure(); } catch (const std::exception& error) {
  warn(fmt::format("{}\nRank {} is stuck in its device's driver, where no error can reach it",
                   plain_message(error), rank_));
  std::abort();
}

void Watchdog::pass_on_failure() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void Watchdog::throw_if_failed() {
  {
    const std::scoped_lock lock(mutex_);
    if (!failure_) return;
  }
  // The program is likely to exit now, which must not pull the driver from under the abort.
  if (!has_thrown_.exchange(true)) aborted_.get_future().wait_for(kLongestAbort);
  std::rethrow_exception(failure_);
}

void Watchdog::patrol(const std::stop_token& stop) {
  try {
    while (!stop.stop_requested()) {
      if (const auto item = oldest_in_flight()) {
        follow(*item, stop);
      } else {
        std::this_thread::sleep_for(kPatrolPause);
      }
    }
  } catch (...) {
    raise(std::current_exception());
  }
}

std::shared_ptr<WorkItem> Watchdog::oldest_in_flight() {
  const std::scoped_lock lock(mutex_);
  for (; !items_.empty() && items_.front()->is_complete(); items_.pop_front()) {
    const Call& call = items_.front()->call;
    if (call.members->own == 0 && call.match != CallHistory::Match::kExpected) {
      clerk_.start([this, call] { sequence_.forget(call); });
    }
  }
  return items_.empty() ? nullptr : items_.front();
}

std::vector<int> Watchdog::find_absent(const Call& call) const {
  const Members& members = *call.members;
  const SequenceCheck::Position own{.counts = call.counts};
  std::vector<int> absent;
  for (std::size_t i = 0; i < positions_.size(); ++i) {
    const SequenceCheck::Position& theirs = positions_[i];
    const bool has_come = theirs.calls_in(members.name) >= call.number();
    if (theirs.has_left && !has_come) fail_peer_ended(members.ranks[i], rank_, call.description);
    const bool is_in_another_call = !theirs.has_left && theirs.group == members.name &&
                                    theirs.calls_in(members.name) == call.number() &&
                                    theirs.description != call.description;
    const bool waits_for_this_rank = !has_come && std::ranges::count(theirs.ranks, rank_) > 0 &&
                                     own.calls_in(theirs.group) < theirs.calls_in(theirs.group);
    if (is_in_another_call || waits_for_this_rank) {
      // So that it finds this rank's position too, and fails with the same message.
      std::this_thread::sleep_for(2 * kQueryPause);
      fail_out_of_step({{members.ranks[i], theirs.description}, {rank_, call.description}});
    }
    if (!has_come) absent.push_back(members.ranks[i]);
  }
  return absent;
}

void Watchdog::follow(const WorkItem& item, const std::stop_token& stop) {
  std::future<void> query;
  Seconds asked_at{0};
  std::vector<int> absent;
  for (Deadline deadline(timeout_); !item.is_complete() && !stop.stop_requested();
       std::this_thread::sleep_for(kPatrolPause)) {
    if (query.valid() && query.wait_for(Seconds(0)) == std::future_status::ready) {
      try {
        query.get();
      } catch (const c10::Error&) {
        let_the_culprit_fail_first();
        if (item.is_complete()) return;  // Rank 0 had finished it, and with it its work.
        fail_peer_ended(0, rank_, item.call.description);
      }
      absent = find_absent(item.call);
    }
    if (backends_.has_lost_a_connection()) {
      let_the_culprit_fail_first();
      fail(
          "rank {} lost its connection to another, in: {}. A rank or the network has failed; "
          "NCCL_DEBUG=WARN tells more",
          rank_, item.call.description);
    }
    const bool is_answer_due = deadline.waited() - asked_at > kQueryPause;
    if (deadline.has_run_out()) {
      // The store is silent when rank 0, which serves it, is the one that has stalled.
      fail_timed_out(query.valid() && is_answer_due ? std::vector{0} : absent, rank_, timeout_,
                     item.call.description);
    }
    if (!query.valid() && is_answer_due) {
      asked_at = deadline.waited();
      query = clerk_.start(
          [this, call = item.call] { positions_ = sequence_.compare_positions(call); });
    }
  }
}

}  // namespace muster::core::device

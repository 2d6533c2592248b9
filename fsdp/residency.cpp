#include "fsdp/residency.h"

#include <algorithm>

#include "core/torch/backward_hooks.h"

namespace muster::fsdp {

Residency::Residency(std::deque<Unit>& units, const Options& options,
                     std::shared_ptr<Requests> requests)
    : units_(units),
      options_(options),
      requests_(std::move(requests)),
      number_(requests_->add(*this)),
      states_(units.size()) {}

void Residency::acquire(std::size_t unit) {
  const bool takes_turns = unit != root() && states_[unit].holds == 0;
  if (takes_turns && requests_->is_open()) {
    if (std::exchange(current_, unit) != unit) drop_all_but(unit, kNone);
  } else if (takes_turns &&
             (unit != current_ || !std::ranges::all_of(units_[unit], &Slab::is_fresh))) {
    enter(unit);
  }
  make_whole(unit, wanted_of(unit));
  ++states_[unit].operators;
}

void Residency::make_whole(std::size_t unit, Gather wanted) {
  const auto is_current = [&](const Slab& slab) { return slab.is_current(wanted); };
  if (requests_->is_open() && !std::ranges::all_of(units_[unit], is_current)) {
    requests_->ask(number_, unit);
  }
  for (Slab& slab : units_[unit]) slab.gather(wanted);
}

void Residency::enter(std::size_t unit) {
  if (unit != current_) advance_to(unit);
  states_[unit].has_its_gradients = false;
  const bool prefetches = core::in_backward_pass()
                              ? options_.backward_prefetch == BackwardPrefetch::kPre
                              : options_.forward_prefetch;
  const std::size_t next = prefetches ? expected_next() : kNone;
  drop_all_but(unit, next);
  // The root comes with the first unit, so that ranks need not agree on when they first use it.
  for (const std::size_t wanted : {root(), unit, next}) start_gather(wanted);
}

void Residency::note_gradients_done(std::size_t unit) {
  states_[unit].has_its_gradients = true;
  if (options_.backward_prefetch != BackwardPrefetch::kPost || unit != current_) return;
  start_gather(expected_next());
}

std::size_t Residency::expected_next() const {
  const auto known = successors_.find({previous_, current_});
  return known != successors_.end() ? known->second : kNone;
}

void Residency::start_gather(std::size_t unit) {
  if (unit == kNone) return;
  for (Slab& slab : units_[unit]) slab.start_gather(wanted_of(unit));
}

void Residency::drop_all_but(std::size_t unit, std::size_t next) {
  for (std::size_t other = 0; other < root(); ++other) {
    const bool is_kept = options_.keeps_units_whole && !states_[other].has_its_gradients;
    if (other != unit && other != next && !is_kept) drop_if_idle(other);
  }
}

void Residency::serve(std::size_t unit, bool is_wanted_here) {
  for (Slab& slab : units_[unit]) slab.serve_gather(is_wanted_here);
}

void Residency::start_afresh() {
  previous_ = current_ = kNone;
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    states_[unit].has_its_gradients = false;
    drop_if_idle(unit);
  }
}

void Residency::advance_to(std::size_t unit) {
  successors_[{previous_, current_}] = unit;
  previous_ = std::exchange(current_, unit);
}

void Residency::hold(std::size_t unit) {
  make_whole(unit, Gather::kExact);
  ++states_[unit].holds;
}

void Residency::unhold(std::size_t unit) {
  if (--states_[unit].holds > 0) return;
  write_back(unit);
  drop_if_idle(unit);
}

void Residency::write_back_held() {
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    if (states_[unit].holds > 0) write_back(unit);
  }
}

void Residency::write_back(std::size_t unit) {
  for (Slab& slab : units_[unit]) {
    // Writes through a raw pointer leave no trace, so any member may have changed.
    for (std::size_t i = 0; i < slab.members().size(); ++i) slab.write_back(i);
  }
}

void Residency::replace_stale() {
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    for (Slab& slab : units_[unit]) {
      if (states_[unit].holds > 0) {
        slab.gather(Gather::kExact);
      } else if (!slab.is_current()) {
        slab.release();
      }
    }
  }
}

void Residency::end_step() {
  advance_to(kNone);
  start_afresh();
}

void Residency::drop_if_idle(std::size_t unit) {
  if (states_[unit].operators > 0 || states_[unit].holds > 0) return;
  for (Slab& slab : units_[unit]) slab.release();
}

}  // namespace muster::fsdp

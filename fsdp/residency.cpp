#include "fsdp/residency.h"

#include <algorithm>

namespace muster::fsdp {

void Residency::acquire(std::size_t unit) {
  const bool takes_turns = unit != root() && states_[unit].holds == 0;
  if (takes_turns && (unit != current_ || !std::ranges::all_of(units_[unit], &Slab::is_fresh))) {
    enter(unit);
  }
  for (Slab& slab : units_[unit]) slab.gather();
  ++states_[unit].operators;
}

void Residency::enter(std::size_t unit) {
  if (unit != current_) advance_to(unit);
  const auto known = successors_.find({previous_, current_});
  const std::size_t next = known != successors_.end() ? known->second : kNone;
  for (std::size_t other = 0; other < root(); ++other) {
    if (other != unit && other != next) drop_if_idle(other);
  }
  // The root comes with the first unit, so that ranks need not agree on when they first use it.
  for (const std::size_t wanted : {root(), unit, next}) {
    if (wanted == kNone) continue;
    for (Slab& slab : units_[wanted]) slab.start_gather();
  }
}

void Residency::advance_to(std::size_t unit) {
  successors_[{previous_, current_}] = unit;
  previous_ = std::exchange(current_, unit);
}

void Residency::hold(std::size_t unit) {
  for (Slab& slab : units_[unit]) slab.gather();
  ++states_[unit].holds;
}

void Residency::unhold(std::size_t unit) {
  if (--states_[unit].holds > 0) return;
  for (Slab& slab : units_[unit]) {
    // Writes through a raw pointer leave no trace, so any member may have changed.
    for (const Member& member : slab.members()) slab.write_back(member);
  }
  drop_if_idle(unit);
}

void Residency::replace_stale() {
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    for (Slab& slab : units_[unit]) {
      if (states_[unit].holds > 0) {
        slab.gather();
      } else if (!slab.is_current()) {
        slab.release();
      }
    }
  }
}

void Residency::end_step() {
  advance_to(kNone);
  previous_ = kNone;
  for (std::size_t unit = 0; unit < units_.size(); ++unit) drop_if_idle(unit);
}

void Residency::drop_if_idle(std::size_t unit) {
  if (states_[unit].operators > 0 || states_[unit].holds > 0) return;
  for (Slab& slab : units_[unit]) slab.release();
}

}  // namespace muster::fsdp

#include "fsdp/residency.h"

#include <algorithm>

#include "core/autograd/backward_hooks.h"

namespace muster::fsdp {

Residency::Residency(std::deque<Unit>& units, const Options& options, Requests& requests,
                     std::int64_t server)
    : units_(units),
      options_(options),
      requests_(requests),
      server_(server),
      states_(units.size()) {}

void Residency::acquire(std::size_t unit) {
  const bool takes_turns = unit != root() && states_[unit].holds == 0;
  if (takes_turns && is_on_request()) {
    if (unit != order_.current()) reshard_all_but(unit, kNone);
    order_.jump_to(unit);
  } else if (takes_turns && (unit != order_.current() ||
                             !std::ranges::all_of(units_[unit], &FlatParameter::is_fresh))) {
    enter(unit);
  }
  unshard(unit, wanted_of(unit));
  ++states_[unit].operators;
}

void Residency::unshard(std::size_t unit, Gather wanted) {
  const auto is_current = [&](const FlatParameter& flat_param) {
    return flat_param.is_current(wanted);
  };
  if (!std::ranges::all_of(units_[unit], is_current)) {
    is_on_request() ? requests_.ask(server_, Requests::Kind::kAllGather, unit)
                    : requests_.let_others_catch_up();
  }
  for (FlatParameter& flat_param : units_[unit]) flat_param.unshard(wanted);
}

void Residency::enter(std::size_t unit) {
  requests_.let_others_catch_up();
  if (unit != order_.current()) order_.advance_to(unit);
  states_[unit].has_its_gradients = false;
  const bool prefetches = core::in_backward_pass()
                              ? options_.backward_prefetch == BackwardPrefetch::kPre
                              : options_.forward_prefetch;
  const std::size_t next = prefetches ? expected_next() : kNone;
  reshard_all_but(unit, next);
  // The root comes with the first unit, so that ranks need not agree on when they first use it.
  for (const std::size_t wanted : {root(), unit, next}) start_unshard(wanted);
}

void Residency::note_gradients_done(std::size_t unit) {
  states_[unit].has_its_gradients = true;
  if (options_.backward_prefetch != BackwardPrefetch::kPost || unit != order_.current() ||
      is_on_request()) {
    return;
  }
  start_unshard(expected_next());
}

void Residency::start_unshard(std::size_t unit) {
  if (unit == kNone) return;
  for (FlatParameter& flat_param : units_[unit]) flat_param.start_unshard(wanted_of(unit));
}

void Residency::reshard_all_but(std::size_t unit, std::size_t next) {
  for (std::size_t other = 0; other < root(); ++other) {
    const bool is_kept = options_.keeps_units_unsharded && !states_[other].has_its_gradients;
    if (other != unit && other != next && !is_kept) reshard_if_idle(other);
  }
}

void Residency::start_afresh() {
  order_.jump_to(kNone);
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    states_[unit].has_its_gradients = false;
    reshard_if_idle(unit);
  }
}

void Residency::hold(std::size_t unit) {
  unshard(unit, Gather::kExact);
  ++states_[unit].holds;
}

void Residency::unhold(std::size_t unit) {
  if (--states_[unit].holds > 0) return;
  write_back(unit);
  reshard_if_idle(unit);
}

void Residency::write_back_held() {
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    if (states_[unit].holds > 0) write_back(unit);
  }
}

void Residency::write_back(std::size_t unit) {
  for (FlatParameter& flat_param : units_[unit]) {
    // Writes through a raw pointer leave no trace, so any member may have changed.
    for (std::size_t i = 0; i < flat_param.members().size(); ++i) flat_param.write_back(i);
  }
}

void Residency::replace_stale() {
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    for (FlatParameter& flat_param : units_[unit]) {
      if (states_[unit].holds > 0) {
        flat_param.unshard(Gather::kExact);
      } else if (!flat_param.is_current()) {
        flat_param.reshard();
      }
    }
  }
}

void Residency::end_step() {
  order_.advance_to(kNone);
  start_afresh();
}

void Residency::note_meeting() {
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    if (states_[unit].holds == 0) std::ranges::for_each(units_[unit], &FlatParameter::note_unread);
  }
}

void Residency::reshard_if_idle(std::size_t unit) {
  if (states_[unit].operators > 0 || states_[unit].holds > 0) return;
  for (FlatParameter& flat_param : units_[unit]) flat_param.reshard();
}

}  // namespace muster::fsdp

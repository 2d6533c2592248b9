#pragma once

#include "core/model/use_order.h"
#include "fsdp/flat_parameter.h"
#include "fsdp/requests.h"

namespace muster::fsdp {

/// Decides which units are unsharded on this rank: the one in use, the one that is expected next,
/// and the root unit, which is the last. LibTorch cannot tell us that a module has finished, so a
/// unit is resharded when another is first used. Under `keeps_units_unsharded` it stays until its
/// gradients are done.
///
/// Every decision follows from the order in which units are used, so ranks that use them in the
/// same order start the same collectives.
class Residency {
 public:
  /// `server` is the model's number in `requests`.
  Residency(std::deque<Unit>& units, const Options& options, Requests& requests,
            std::int64_t server);

  /// See Note [Units on request].
  bool is_on_request() const { return options_.may_skip_units || requests_.is_open(); }
  /// Collective. Makes a unit unsharded for one operator.
  void acquire(std::size_t unit);
  void release(std::size_t unit) { --states_[unit].operators; }

  /// Whether the unit is unsharded in its own types, whatever its plans say. A rank may use it in a
  /// way of its own then.
  bool is_kept_exact(std::size_t unit) const { return states_[unit].holds > 0 || is_on_request(); }

  /// Collective. Makes a unit unsharded until `unhold`. Using it meanwhile involves no other rank.
  void hold(std::size_t unit);
  void unhold(std::size_t unit);
  /// Brings the shards of held units up to date, as `unhold` does.
  void write_back_held();

  /// Collective. The backward pass has given the unit all of its gradients.
  void note_gradients_done(std::size_t unit);
  /// Collective. Where shards have changed, unshards held units again and reshards the others, so
  /// that no raw pointer shows old values.
  void replace_stale();
  /// Reshards all that is not held.
  void end_step();
  /// The same, and the next use follows no other.
  void start_afresh();
  void reshard_if_idle(std::size_t unit);
  /// All ranks have met since `end_step`.
  void note_meeting();

 private:
  static constexpr std::size_t kNone = core::UseOrder::kNone;

  struct State {
    int operators = 0;
    int holds = 0;
    bool has_its_gradients = false;
  };

  std::size_t root() const { return units_.size() - 1; }

  Gather wanted_of(std::size_t unit) const {
    return is_kept_exact(unit) ? Gather::kExact : Gather::kAsPlanned;
  }
  void unshard(std::size_t unit, Gather wanted);
  void write_back(std::size_t unit);
  void enter(std::size_t unit);
  std::size_t expected_next() const { return order_.after(order_.last_two()); }
  void start_unshard(std::size_t unit);
  void reshard_all_but(std::size_t unit, std::size_t next);

  std::deque<Unit>& units_;
  Options options_;
  Requests& requests_;
  std::int64_t server_;
  std::vector<State> states_;
  core::UseOrder order_;
};

}  // namespace muster::fsdp

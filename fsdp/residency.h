#pragma once

#include <limits>
#include <map>

#include "fsdp/requests.h"
#include "fsdp/slab.h"

namespace muster::fsdp {

/// Decides which units are whole on this rank: the one in use, the one that is expected next, and
/// the root unit, which is the last. LibTorch cannot tell us that a module has finished, so a unit
/// is released when another is first used. Under `keeps_units_whole` it stays until its gradients
/// are done.
///
/// Every decision follows from the order in which units are used, so ranks that use them in the
/// same order start the same collectives.
class Residency final : private Requests::Server {
 public:
  Residency(std::deque<Unit>& units, const Options& options, std::shared_ptr<Requests> requests);
  ~Residency() override { requests_->remove(number_); }

  /// Collective. Makes a unit whole for one operator.
  void acquire(std::size_t unit);
  void release(std::size_t unit) { --states_[unit].operators; }

  /// Whether the unit is whole in its own types, whatever its plans say. A rank may use it in a way
  /// of its own then.
  bool is_kept_exact(std::size_t unit) const {
    return states_[unit].holds > 0 || requests_->is_open();
  }

  /// Collective. Makes a unit whole until `unhold`. Using it meanwhile involves no other rank.
  void hold(std::size_t unit);
  void unhold(std::size_t unit);
  /// Brings the shards of held units up to date, as `unhold` does.
  void write_back_held();

  /// Collective. The backward pass has given the unit all of its gradients.
  void note_gradients_done(std::size_t unit);
  /// Collective. Where shards have changed, gathers held units again and releases the others, so
  /// that no raw pointer shows old values.
  void replace_stale();
  /// Releases all that is not held.
  void end_step();

 private:
  static constexpr std::size_t kNone = std::numeric_limits<std::size_t>::max();

  struct State {
    int operators = 0;
    int holds = 0;
    bool has_its_gradients = false;
  };

  std::size_t root() const { return units_.size() - 1; }
  void serve(std::size_t unit, bool is_wanted_here) override;
  void start_afresh() override;

  Gather wanted_of(std::size_t unit) const {
    return is_kept_exact(unit) ? Gather::kExact : Gather::kAsPlanned;
  }
  void make_whole(std::size_t unit, Gather wanted);
  void write_back(std::size_t unit);
  void enter(std::size_t unit);
  std::size_t expected_next() const;
  void start_gather(std::size_t unit);
  void drop_all_but(std::size_t unit, std::size_t next);
  void advance_to(std::size_t unit);
  void drop_if_idle(std::size_t unit);

  std::deque<Unit>& units_;
  Options options_;
  std::shared_ptr<Requests> requests_;
  std::int64_t number_;
  std::vector<State> states_;
  std::size_t previous_ = kNone;
  std::size_t current_ = kNone;
  /// The unit that last followed each pair of units. A pair tells forward from backward, and the
  /// two uses of a tied embedding apart.
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> successors_;
};

}  // namespace muster::fsdp

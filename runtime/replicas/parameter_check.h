#pragma once

#include <deque>
#include <unordered_set>

#include "core/comm/agreement.h"
#include "core/comm/fingerprint.h"
#include "core/comm/mesh.h"
#include "core/tensor/stamp.h"
#include "runtime/replicas/drift.h"

// Note [Replicas are checked]
// A change that the program makes to a whole parameter leaves a trace in its stamp. The ranks
// report those when they meet, and all take the values of the lowest rank that changed it. What
// leaves no trace, such as a raw pointer or an optimizer that steps differently on each rank, shows
// in a fingerprint, and is an error: nobody can tell which rank is right. Each step takes that of
// another part of the parameters, and a later meeting compares it, so that no host waits for its
// device.
namespace muster::detail {

/// Keeps the replicas of one strategy's parameters alike.
class ParameterCheck {
 public:
  /// Those of a strategy that shards are its shards, whose changes are its own concern.
  ParameterCheck(const core::DataParallelGroups& groups, std::vector<Replicated> parameters,
                 bool are_shards);

  void report(core::Rider& rider) const;
  /// Collective. Returns whether it has written to a shard. Before a save it compares everything.
  bool settle(core::Rider& rider, bool is_before_save);
  /// Takes the fingerprint of the next part.
  void rotate();
  /// What has been done to the tensors on these storages was the same on all ranks.
  void accept(const std::unordered_set<const void*>& storages);

 private:
  struct State {
    core::Stamp agreed;
    /// How many changes in a row have been found to be the same on all ranks.
    int changes_alike = 0;
    /// The value of `turn_` at the last of them.
    std::int64_t turn_of_change = 0;
  };

  struct Changes {
    std::vector<std::size_t> on_some_ranks;
    std::vector<std::size_t> on_all_ranks;
  };

  std::vector<std::string> layout() const;
  Changes read_changes(core::Rider& rider) const;
  /// Whether the program changes it in every step, as one with no optimizer does. Then only the
  /// rotating fingerprint compares it.
  bool is_trusted(std::size_t index) const;
  /// Collective. Returns those that may differ.
  std::vector<std::size_t> compare(const std::vector<std::size_t>& changed, bool is_before_save);
  /// Collective.
  void refuse_training_apart(const std::vector<std::size_t>& different);
  /// Collective.
  void unify(const std::vector<std::size_t>& changed);
  /// Collective.
  bool compare_all();

  core::ProcessGroup& process_group_;
  core::ProcessGroup& replicas_;
  /// Its ranks have different parts, and so different fingerprints.
  core::ProcessGroup& parts_;
  std::vector<Replicated> parameters_;
  /// Empty for shards.
  std::vector<State> states_;
  std::deque<core::AwaitedFingerprint> fingerprints_;
  std::int64_t turn_ = 0;
};

}  // namespace muster::detail

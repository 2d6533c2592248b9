#pragma once

#include <unordered_map>

#include "core/comm/agreement.h"
#include "core/comm/fingerprint.h"
#include "core/comm/mesh.h"
#include "fsdp/flat_parameter.h"

// Note [Writes to sharded parameters]
// Of what a program writes to a gathered parameter, each rank's shard takes its own part. If the
// ranks wrote different values, or only some wrote, the parts would not belong together. So a rank
// also keeps the whole of what it wrote, and goes on seeing that, until the ranks next meet. Then
// all take the values of the lowest rank that wrote. Memory for such copies is limited. Of a
// parameter beyond that, a rank keeps a fingerprint of each write, and a difference is an error.
namespace muster::fsdp {

/// Throws if a parameter has been given other memory whose values its shards cannot take.
void require_shardable(const Member& member);

/// What the program has written to one model's sharded parameters since the ranks last met.
class Rewrites {
 public:
  explicit Rewrites(const core::DataParallelGroups& groups) : groups_(groups) {}
  Rewrites(const Rewrites&) = delete;
  Rewrites& operator=(const Rewrites&) = delete;

  /// All ranks add theirs in the same order.
  void add(FlatParameter& flat_param);

  /// An operator has written to the gathered member.
  void note_write(const FlatParameter& flat_param, std::size_t member, bool others_may_unshard);
  // While a flat parameter is held, raw pointers and other threads may write to it, which only its
  // values tell. Call each of the last two before it is written back.
  void hold(const FlatParameter& flat_param);
  void unhold(const FlatParameter& flat_param);
  void look_at_held();
  /// Whether `set_data` has taken a parameter from its shards.
  bool any_has_other_memory() const;
  /// Makes those sharded again, as if their new values had been written to them.
  void take_other_memory();
  void forget(const FlatParameter& flat_param, std::size_t member);

  bool has_writes(const FlatParameter& flat_param) const;
  void report(core::Rider& rider) const;
  /// Whether any rank has written anything.
  bool read_report(core::Rider& rider);
  /// Collective. The flat parameters that were written are stale afterwards.
  void settle(bool replicas_stay_apart);

 private:
  struct Writes {
    /// The whole parameter, flat. Undefined if there is a `history`.
    at::Tensor kept;
    std::vector<core::Fingerprint> history;
    /// While it is held: of the values that are accounted for.
    std::optional<core::Fingerprint> last_seen;
    // What the ranks have reported.
    bool any_wrote = false;
    bool any_lacks_values = false;

    bool has_any() const { return kept.defined() || !history.empty(); }
  };

  struct Watched {
    FlatParameter* flat_param;
    std::vector<Writes> members;
    std::int64_t outside_changes;
    int holds = 0;
  };

  Watched& watched(const FlatParameter& flat_param) {
    return flat_params_[index_of_.at(&flat_param)];
  }
  void record(Watched& entry, std::size_t member, const at::Tensor& values);
  void drop_values(Writes& writes);
  /// What has been kept must not take the place of newer shards.
  void drop_outdated(Watched& entry);
  void on_arrival(Watched& entry);
  void look_at(Watched& entry);
  void require_same_histories(core::ProcessGroup& among);

  core::DataParallelGroups groups_;
  std::vector<Watched> flat_params_;
  std::unordered_map<const FlatParameter*, std::size_t> index_of_;
  std::size_t kept_bytes_ = 0;
};

}  // namespace muster::fsdp

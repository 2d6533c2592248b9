#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "core/comm/process_group.h"
#include "core/layout/shard.h"
#include "core/model/named_tensors.h"
#include "fsdp/common_memory.h"
#include "fsdp/gather_plan.h"
#include "fsdp/offload_streams.h"
#include "fsdp/options.h"
#include "fsdp/shard_memory.h"

namespace muster::fsdp {

/// One parameter's place in a flat parameter.
struct Member {
  const core::ModelTensor* source = nullptr;
  /// Those that it was sharded with.
  std::vector<std::int64_t> sizes;
  /// Hollow except while the flat parameter is all-gathered. See Note [Hollow tensors].
  c10::Storage storage;
  /// In the whole flat parameter.
  core::Range place;
  core::Shard shard;
  /// Where `shard.local` starts in the rank's part of the flat parameter.
  std::int64_t local_offset = 0;
  /// Whether the backward pass has stepped it, and the program has yet to call `step()`.
  bool is_stepped_early = false;
};

/// What an all-gather must give. See Note [All-gathering in the half type].
enum class Gather : std::uint8_t {
  /// Each member in the type that the flat parameter's plan has for it, or in its own.
  kAsPlanned,
  /// All members in their own type.
  kExact,
};

/// Parameters of one type, laid end to end in a buffer of which each rank of a group keeps an equal
/// part. Unsharding rebuilds the buffer and points the parameters straight into it, with no further
/// copy.
class FlatParameter {
 public:
  /// Collective. `process_group` has the ranks that divide it. The shards have no values yet, and
  /// the parameters are left as they are. `offload` is null unless the shards lie on the CPU.
  FlatParameter(core::ProcessGroup& process_group, const Options& options,
                std::shared_ptr<OffloadStreams> offload, std::string unit,
                const std::vector<const core::ModelTensor*>& parameters);
  FlatParameter(const FlatParameter&) = delete;
  FlatParameter& operator=(const FlatParameter&) = delete;
  ~FlatParameter() { reshard(); }

  /// The name of its unit, for messages.
  const std::string& unit() const { return unit_; }
  std::vector<Member>& members() { return members_; }
  const std::vector<Member>& members() const { return members_; }
  const at::Tensor& local() const { return local_; }
  bool is_trainable() const;
  GatherPlan& plan() { return plan_; }
  /// See `GatherPlan::agree`.
  std::span<const std::uint8_t> agree_on_plan(std::span<const std::uint8_t> flags);

  /// Collective. Does nothing if the present shards are being all-gathered already.
  void start_unshard(Gather wanted);
  /// Collective. Makes the parameters usable.
  void unshard(Gather wanted);
  /// Once all-gathered: fills the member's storage. That is collective if it came in the half type.
  void require_exact(std::size_t member);
  /// Once all-gathered: `view` of the member in the half type, if it came in that. Otherwise
  /// `view`.
  at::Tensor values_for_cast(std::size_t member, const at::Tensor& view) const;
  /// Collective. Takes part in an all-gather even if this rank has no need of one. The ranks have
  /// just met.
  void serve_unshard(bool keep_result);
  /// Whether an all-gather has started, and no shard has changed since.
  bool is_current(Gather wanted = Gather::kAsPlanned) const {
    return unsharded_.defined() && unsharded_version_ == version() &&
           (wanted == Gather::kAsPlanned || !is_half());
  }
  /// Whether the parameters are usable, too.
  bool is_fresh() const { return is_lent_ && is_current(); }
  void reshard();
  /// See Note [Shards in common memory].
  bool is_in_common_memory() const { return common_ != nullptr; }
  /// Rises with each all-gather that the rank takes part in.
  std::uint64_t gathers() const { return gathers_; }
  /// All ranks have resharded it since the last of those.
  void note_unread();
  /// Before an optimizer steps its shards past the interceptor.
  void before_write() { memory_->before_write(); }
  /// Keeps this rank's part of what has been written to the all-gathered parameter.
  void write_back(std::size_t member);
  /// Keeps this rank's part of a member's whole values. What has been all-gathered is then stale.
  void store(std::size_t member, const at::Tensor& values);
  /// Takes what has been all-gathered for stale.
  void invalidate() { unsharded_version_ = -1; }
  /// Rises with each change to a shard but those of `write_back` and `store`.
  std::int64_t outside_changes() const { return version() - own_changes_; }
  /// Once all-gathered: the member's elements, in the type in which they came.
  at::Tensor unsharded(std::size_t member) const;
  /// `function` is called whenever an all-gather has ended, before its values are used.
  void call_on_arrival(std::function<void()> function) { on_arrival_ = std::move(function); }

  /// Makes the member's storage, which must be bound by now, hollow.
  static void hollow_out(const Member& member);

 private:
  /// Rises with each change to a shard.
  std::int64_t version() const;
  /// Whether the present all-gather is in the half type.
  bool is_half() const { return unsharded_.defined() && unsharded_.dtype() != local_.dtype(); }
  bool came_as_half(std::size_t member) const { return is_half() && !plan_.exact_offset(member); }
  /// For a member that came in its own type: its buffer, and where it starts in that.
  std::pair<at::Tensor, std::int64_t> place_of(std::size_t member) const;
  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) const;
  at::Tensor allocate_unsharded(at::ScalarType dtype) const;
  /// `send` starts on the buffers.
  void begin_all_gather(bool as_half, const std::function<core::Work()>& send);
  void begin_all_gather(bool as_half, const std::string& tag);
  /// Collective. What a gather comes to in common memory.
  core::Work start_meeting(const std::string& tag);
  /// Collective. Whether all shards are in common memory at present.
  bool are_all_at_home() const;
  /// `exact` is undefined unless `unsharded` is in the half type, and some members are exact.
  core::Work start_all_gather_into(const at::Tensor& unsharded, const at::Tensor& exact,
                                   const std::string& tag) const;

  core::ProcessGroup& process_group_;

  std::shared_ptr<OffloadStreams> offload_;
  std::string unit_;
  std::vector<Member> members_;
  /// Null unless the ranks can share memory.
  std::shared_ptr<CommonMemory> common_;
  at::Tensor local_;
  std::shared_ptr<ShardMemory> memory_;
  GatherPlan plan_;
  at::Tensor unsharded_;
  /// The exact members, while `unsharded_` is in the half type.
  at::Tensor exact_;
  core::Work work_;
  std::int64_t unsharded_version_ = 0;
  std::int64_t own_changes_ = 0;
  std::uint64_t gathers_ = 0;
  bool is_lent_ = false;
  bool has_arrived_ = false;
  std::function<void()> on_arrival_;
};

/// Parameters that are all-gathered and reduced together: one flat parameter for each type, frozen
/// ones apart.
using Unit = std::deque<FlatParameter>;

}  // namespace muster::fsdp

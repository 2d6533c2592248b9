#pragma once

#include <deque>
#include <string>
#include <vector>

#include "core/comm/communicator.h"
#include "core/model/inventory.h"
#include "core/model/shard.h"
#include "fsdp/common_memory.h"
#include "fsdp/options.h"

namespace muster::fsdp {

/// One parameter's place in a slab.
struct Member {
  const core::ModelTensor* source = nullptr;
  /// Hollow except while the slab is gathered. See Note [Hollow tensors].
  c10::Storage storage;
  core::Shard shard;
  /// Where `shard.local` starts in the rank's part of the slab.
  std::int64_t local_offset = 0;
};

/// Parameters of one type, laid end to end in a buffer of which each rank of a group keeps an equal
/// part. Gathering rebuilds the buffer and points the parameters straight into it, with no further
/// copy.
class Slab {
 public:
  /// Collective. The shards have no values yet, and the parameters are left as they are.
  Slab(core::Communicator& communicator, const Options& options, std::string unit,
       const std::vector<const core::ModelTensor*>& parameters);
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;
  ~Slab() { release(); }

  /// The name of its unit, for messages.
  const std::string& unit() const { return unit_; }
  std::vector<Member>& members() { return members_; }
  const std::vector<Member>& members() const { return members_; }
  const at::Tensor& local() const { return local_; }
  bool is_trainable() const;

  /// Collective. Does nothing if the present shards are being gathered already.
  void start_gather();
  /// Collective. Makes the parameters usable.
  void gather();
  /// Collective. Takes part in a gather even if this rank has no need of one. No optimizer steps
  /// meanwhile, so shards in common memory are read where they lie.
  void serve_gather(bool keep_result);
  /// Whether a gather has started, and no shard has changed since.
  bool is_current() const { return whole_.defined() && gathered_version_ == version(); }
  /// Whether the parameters are usable, too.
  bool is_fresh() const { return is_lent_ && is_current(); }
  void release();
  /// Keeps this rank's part of what has been written to the gathered parameter.
  void write_back(const Member& member);

  /// Makes the member's storage, which must be bound by now, hollow.
  static void hollow_out(const Member& member);

 private:
  class WriteCounter;

  /// Rises with each change to a shard.
  std::int64_t version() const;
  at::Tensor allocate_whole() const;
  core::Work start_gather_into(const at::Tensor& whole) const;

  core::Communicator& communicator_;
  core::Groups groups_;
  std::string unit_;
  std::vector<Member> members_;
  /// Where frozen parameters lie if the ranks can share memory. Otherwise null.
  std::shared_ptr<CommonMemory> common_;
  at::Tensor local_;
  std::shared_ptr<WriteCounter> writes_;
  at::Tensor whole_;
  core::Work work_;
  std::int64_t gathered_version_ = 0;
  bool is_lent_ = false;
};

/// Parameters that are gathered and reduced together: one slab for each type, frozen ones apart.
using Unit = std::deque<Slab>;

}  // namespace muster::fsdp

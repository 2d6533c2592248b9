#pragma once

#include <array>
#include <optional>

#include "core/comm/agreement.h"
#include "core/layout/shard.h"
#include "core/model/match.h"
#include "core/model/placer.h"

namespace muster::core {

/// Collective. Fills the shard of a tensor with its starting values.
using LoadShard = std::function<void(const ModelTensor&, const Shard&)>;

/// Gives a model its starting values on every rank: from the checkpoint where that has them, and
/// else from rank 0's model, by replay if it is empty. Beyond its own part, a rank holds two pieces
/// of `kPieceBytes`; rank 0 also holds the one tensor that it is replaying. All calls are
/// collective.
class WeightLoader {
 public:
  /// Checks the checkpoint against the model and against its checksums, and changes nothing.
  WeightLoader(ProcessGroup& process_group, const NamedTensors& model,
               const PrepareOptions& options);

  /// Also moves the tensor to the process group's device.
  void load_whole(const ModelTensor& wanted);
  /// The same on a rank of the stages that `layout` names. The others call `load_shard`.
  void load_whole(const ModelTensor& wanted, const Layout& layout);
  /// Fills `shard.local`, and leaves the model's tensor as it is.
  void load_shard(const ModelTensor& wanted, const Shard& shard);
  /// Values are complete, and errors are thrown, only here.
  void finish();

 private:
  /// Only a rank that reads can call it.
  using Source = Layout::Source;

  struct Lane {
    at::Tensor buffer;
    Work work;
  };

  void open_checkpoint(const NamedTensors& model, const PrepareOptions& options);
  void verify_checkpoint();
  /// The tensor's own memory if it can be filled there, and else a new one. Either is flat.
  at::Tensor flat_target(const ModelTensor& wanted) const;
  Source source_of(const ModelTensor& wanted);
  /// Sends `total` elements from rank 0 to one rank, or to all. `target` is defined on those that
  /// receive.
  void stream(const ModelTensor& wanted, const Source& source, std::int64_t total,
              std::optional<int> destination, const at::Tensor& target);
  void drain();

  ProcessGroup& process_group_;
  SharedFailure failure_;
  TensorPlacer placer_;
  /// On the ranks that read.
  std::optional<Checkpoint> checkpoint_;
  Match match_;
  bool is_sliced_ = false;
  /// By tensor, on all ranks.
  std::vector<std::uint8_t> is_stored_;
  /// Rank 0 reads into one while the other is being sent.
  std::array<Lane, 2> lanes_;
  std::size_t pieces_sent_ = 0;
  /// For `finish`. A pipeline's stages make their calls in turn, but read their files at once.
  std::vector<std::function<void()>> later_;
};

}  // namespace muster::core

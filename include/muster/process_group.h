#pragma once

#include <ATen/core/Tensor.h>
#include <muster/options.h>

#include <string>
#include <vector>

namespace muster {
namespace core {
class ProcessGroup;
}  // namespace core

/// Some ranks of the job, this one among them. It is a handle, and cheap to copy.
///
/// A collective involves the group's ranks alone, and ranks count within the group. Any two ranks
/// must make the calls that they share, in whichever groups, in the same order.
///
/// Collectives return new tensors, and are differentiable. Their backward passes are collective
/// too, and give the gradients of the sum of all ranks' losses.
class ProcessGroup {
 public:
  /// For Muster's own use. See `PartialState::world_group`.
  explicit ProcessGroup(core::ProcessGroup& group) : group_(&group) {}

  /// This rank's place in the group, from 0.
  int rank() const;
  /// How many ranks it has.
  int size() const;
  /// Their numbers in the job, in the group's order.
  const std::vector<int>& ranks() const;
  /// Collective. The ranks that give the same `color`, ordered by `key` and then as they are here.
  ProcessGroup split(int color, int key = 0) const;

  /// Collective. Returns once all ranks have called it.
  void barrier() const;
  /// Collective. The ranks' tensors, combined element by element. A minimum or a maximum has no
  /// gradient.
  at::Tensor all_reduce(const at::Tensor& tensor, Reduction reduction = Reduction::kSum) const;
  /// Collective. The ranks' tensors, joined along a dimension.
  at::Tensor all_gather(const at::Tensor& tensor, std::int64_t dim = 0) const;
  /// Collective. This rank's equal part, along a dimension, of what `all_reduce` would give.
  at::Tensor reduce_scatter(const at::Tensor& tensor, std::int64_t dim = 0,
                            Reduction reduction = Reduction::kSum) const;
  /// Collective. The tensor that one rank gave. The others give one of the same shape and type.
  at::Tensor broadcast(const at::Tensor& tensor, int source) const;
  /// Collective. Sends each rank its equal run of the rows, and joins what all have sent here.
  at::Tensor all_to_all(const at::Tensor& tensor) const;
  /// Collective. The same, but rank `r` is sent the next `rows[r]` rows. `received`, if it is
  /// given, gets the number that came from each.
  at::Tensor all_to_all(const at::Tensor& tensor, const std::vector<std::int64_t>& rows,
                        std::vector<std::int64_t>* received = nullptr) const;

  /// Returns once `destination` has called `receive`. No gradient comes back, so the tensor must
  /// not need one.
  void send(const at::Tensor& tensor, int destination) const;
  /// What `source` sends next, on the CPU if it was there, and else on this rank's device.
  at::Tensor receive(int source) const;

 private:
  friend class DeviceMesh;

  core::ProcessGroup* group_;
};

/// The ranks of a group, laid out along named axes. Neighbours lie along the last.
class DeviceMesh {
 public:
  /// One dimension of the mesh.
  struct Axis {
    /// Any name, which no other axis has.
    std::string name;
    /// The ranks along it.
    int size = 1;
  };

  /// On all ranks alike. The sizes must multiply to that of the group.
  DeviceMesh(ProcessGroup ranks, std::vector<Axis> axes);

  /// From the outermost in.
  const std::vector<Axis>& axes() const { return axes_; }
  /// The ranks that differ from this one only along an axis. Its `rank()` is this one's coordinate.
  ProcessGroup group(const std::string& axis) const { return group_along({axis}); }
  /// The same for several axes at once.
  ProcessGroup group_along(const std::vector<std::string>& axes) const;

 private:
  ProcessGroup ranks_;
  std::vector<Axis> axes_;
};

}  // namespace muster

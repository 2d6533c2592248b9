#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/comm/process_group.h"

namespace muster::core {

// The axes of a model's mesh, from the outermost in.
inline constexpr std::string_view kPipelineAxis = "pp";
inline constexpr std::string_view kReplicateAxis = "dp_replicate";
inline constexpr std::string_view kShardAxis = "dp_shard";
inline constexpr std::string_view kContextAxis = "cp";
inline constexpr std::string_view kTensorAxis = "tp";

/// The ranks of a process group, laid out along named axes. Neighbours lie along the last.
class Mesh {
 public:
  struct Axis {
    std::string name;
    int size = 1;
  };

  /// Throws unless the sizes multiply to that of the group.
  Mesh(ProcessGroup& all, std::vector<Axis> axes);

  ProcessGroup& all() const { return *all_; }
  const std::vector<Axis>& axes() const { return axes_; }
  /// The ranks that differ from this one only along these axes, in the mesh's order.
  ProcessGroup& group(const std::vector<std::string_view>& along) const;
  /// As in `dp_shard 2 x tp 4`.
  std::string text() const;

 private:
  ProcessGroup* all_;
  std::vector<Axis> axes_;
};

/// The ranks over which some parameters' gradients are averaged, as the two axes of a mesh.
struct DataParallelGroups {
  ProcessGroup* all = nullptr;
  /// Those that divide one copy of the parameters among them.
  ProcessGroup* shard = nullptr;
  /// Those that have the same part as this rank.
  ProcessGroup* replicate = nullptr;

  /// For parameters of which each rank has a copy.
  static DataParallelGroups replicas(ProcessGroup& ranks) {
    return {.all = &ranks, .shard = &ranks.subgroup({ranks.rank()}), .replicate = &ranks};
  }
};

}  // namespace muster::core

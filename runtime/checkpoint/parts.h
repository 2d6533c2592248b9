#pragma once

#include "core/comm/agreement.h"
#include "core/layout/shard.h"
#include "runtime/checkpoint/sink.h"

namespace muster::state {

/// The part with what each rank has for itself.
inline constexpr const char* kRanksPart = "ranks";

inline std::string file_of_rank(const std::string& part, int rank) {
  return part + ".rank-" + std::to_string(rank) + ".safetensors";
}

/// A tensor that is to be saved.
struct Entry {
  std::string name;
  /// Of the whole tensor.
  std::vector<std::int64_t> shape;
  /// All of it, or this rank's part if it is sharded.
  at::Tensor values;
  const core::Shard* shard = nullptr;
  /// Whether the replicas may differ in it, or even in having it. Otherwise any one may write it.
  bool is_from_first_replica = false;
};

/// All ranks list the same entries, except in `kRanksPart`.
struct Part {
  std::string name;
  std::vector<Entry> entries;

  bool is_own() const { return name == kRanksPart; }
};

inline void add_whole(Part& part, std::string name, const at::Tensor& values) {
  part.entries.push_back({std::move(name), values.sizes().vec(), values});
}

/// Collective. Gives the sink this rank's files, one for each part, and returns what they hold.
/// With `whole_tensors`, rank 0 gets all that is not a rank's own. The sink's errors go to
/// `failure`.
Manifest write_parts(core::ProcessGroup& process_group, std::vector<Part> parts, bool whole_tensors,
                     Sink& sink, core::SharedFailure& failure);

}  // namespace muster::state

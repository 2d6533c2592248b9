#pragma once

#include <map>

#include "core/model/loader.h"
#include "parallel/pipeline/other_stages.h"

namespace muster::detail {

/// Loads the parameters of a pipeline. The sets of stages that hold some take turns, and tell all
/// other ranks how they have laid each out. Every call is collective.
class StageLoader {
 public:
  StageLoader(core::ProcessGroup& world, core::WeightLoader& loader,
              const core::NamedTensors& model, int stage_size)
      : world_(world), loader_(loader), model_(model), stage_size_(stage_size) {}

  /// The ranks of those stages call `own_part`, and that calls the next two. The others free their
  /// memory for what it loads.
  void take_turn(const std::vector<int>& stages, const std::function<void()>& own_part);
  void load_shard(const core::ModelTensor& parameter, const core::Shard& shard);
  void load_whole(const core::ModelTensor& parameter);

  /// Of a parameter that has been loaded.
  const core::Layout& layout_of(const core::ModelTensor& parameter) const {
    return layouts_.at(parameter.index);
  }

 private:
  /// Returns what the first rank of the present turn gave.
  std::string tell(const std::string& text);
  const core::Layout& announce(const core::ModelTensor& parameter, core::Layout layout);

  core::ProcessGroup& world_;
  core::WeightLoader& loader_;
  const core::NamedTensors& model_;
  int stage_size_;
  /// Whose turn it is.
  std::vector<int> stages_;
  std::map<std::size_t, core::Layout> layouts_;
};

}  // namespace muster::detail

#pragma once

#include <muster/state.h>

#include "runtime/checkpoint/load_plan.h"
#include "runtime/checkpoint/parts.h"
#include "runtime/data/loader.h"

namespace muster::state {

/// The places of the process's data loaders, in checkpoints. A loader is known again by its
/// dataset's size, its options and, among several that are alike, a few of its examples.
class LoaderPlaces {
 public:
  explicit LoaderPlaces(core::ProcessGroup& process_group) : process_group_(process_group) {}

  /// Reads those examples now, before any workers do. `saved` are the loaders of a checkpoint.
  void take_samples(const nlohmann::json& saved = nlohmann::json::array());
  /// Returns their list for the manifest. `counts_steps`: a batch is done once a step has followed.
  nlohmann::json capture(bool counts_steps, Part& own);
  /// Collective.
  void restore(const LoadStateOptions& options, LoadPlan& load_plan);

 private:
  /// All that tells each from the others.
  nlohmann::json describe() const;

  core::ProcessGroup& process_group_;
  /// On rank 0.
  std::map<std::weak_ptr<detail::Loader>, std::string, std::owner_less<>> samples_;
};

}  // namespace muster::state

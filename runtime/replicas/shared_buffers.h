#pragma once

#include <torch/nn/module.h>

#include <set>

#include "core/comm/agreement.h"
#include "core/tensor/stamp.h"
#include "runtime/replicas/drift.h"

namespace muster::detail {

/// A model's buffers, which follow rank 0's. One that has ever differed between the ranks in shape
/// or type, or that only some have had, is each rank's own from then on.
class SharedBuffers {
 public:
  SharedBuffers(core::ProcessGroup& process_group, const torch::nn::Module& model);

  /// Unless `is_due`, they are shared only if a rank has changed one since the last time.
  void report(core::Rider& rider, bool is_due);
  /// Collective.
  void settle(core::Rider& rider);

 private:
  /// Finds those that have been registered or replaced since.
  void find_buffers();
  std::vector<std::string> layout() const;
  /// Collective.
  void leave_unlike_ones();

  core::ProcessGroup& process_group_;
  /// The model by its path, which is empty. If no `shared_ptr` owns it, nothing tells how long it
  /// lives, so then these are its children, and its own buffers are those of `fixed_`.
  std::vector<std::pair<std::string, std::weak_ptr<const torch::nn::Module>>> modules_;
  std::vector<Replicated> fixed_;
  std::set<std::string> own_names_;
  std::vector<Replicated> buffers_;
  /// By buffer, from when they were last shared.
  std::vector<core::Stamp> stamps_;
};

}  // namespace muster::detail

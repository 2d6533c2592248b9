#pragma once

#include "fsdp/gradients.h"
#include "fsdp/residency.h"
#include "fsdp/rewrites.h"

namespace muster::fsdp {

using UnitGradients = std::deque<FlatParameterGradients>;

/// One model's reduce-scatters that are under way, and the steps that follow them. See
/// Note [Stepping in the backward pass].
class Reductions {
 public:
  /// `process_group` has all ranks of the model. `offload` is null unless the shards lie on the
  /// CPU.
  Reductions(core::ProcessGroup& process_group, OffloadStreams* offload, Residency& residency,
             const Rewrites& rewrites)
      : process_group_(process_group),
        offload_(offload),
        residency_(residency),
        rewrites_(rewrites) {}

  /// Collective. The unit is stepped too, if `sync` says so and nothing forbids it.
  void start(std::size_t index, Unit& unit, UnitGradients& gradients, const core::Sync& sync);
  void finish();
  /// For what a pass that threw has left. It steps nothing.
  void abandon();

 private:
  struct UnitReduction {
    Unit* unit;
    UnitGradients* gradients;
    std::vector<core::Work> works{};
    core::EarlyStep* early_step = nullptr;
    /// Whether any rank has used each member, and then whether any has written to one.
    at::Tensor flags{};
    /// Of each flat parameter, when it was resharded.
    std::vector<std::uint64_t> gathers{};
  };

  void prepare_step(std::size_t index, UnitReduction& reduction, core::EarlyStep& early_step);
  void wait_until_left(std::size_t count);
  void step(const UnitReduction& reduction) const;

  core::ProcessGroup& process_group_;
  OffloadStreams* offload_;
  Residency& residency_;
  const Rewrites& rewrites_;
  std::deque<UnitReduction> under_way_;
};

}  // namespace muster::fsdp

#pragma once

#include <atomic>
#include <memory>

#include "base/settings.h"
#include "core/comm/membership.h"
#include "core/comm/mesh.h"
#include "core/comm/transport.h"

namespace muster::fsdp {
class Requests;
}  // namespace muster::fsdp

namespace muster::detail {

class Loader;

/// Which rank of some ranks this process is, and how it reaches the others. One is the launcher's,
/// and each `World` has another. None is ever destroyed, since groups, tensors and graphs point to
/// it; `close` frees what it holds.
struct Job {
  Settings settings;
  core::Membership membership;
  std::unique_ptr<core::Transport> transport;
  /// All ranks.
  core::ProcessGroup* world = nullptr;
  /// How many models have been prepared.
  std::size_t models = 0;
  /// See `PartialState::set_trigger`.
  std::atomic<bool> trigger = false;

  /// In the order in which they were prepared.
  std::vector<std::weak_ptr<Loader>> loaders{};
  /// One for all of its accelerators.
  std::shared_ptr<fsdp::Requests> requests{};
  // What it has taken of the process. See runtime/ranks/takeover.h.
  std::shared_ptr<void> cpu_allocator{};
  std::shared_ptr<void> cpu_kernels{};
  std::shared_ptr<void> gpu_kernels{};
  std::shared_ptr<void> signal_handlers{};
  /// See `state::preemptions`.
  std::uint64_t preemptions_seen = 0;
  /// The highest that has been logged, as of the present state of the training.
  std::optional<std::int64_t> logged_step{};
  /// Whether the trackers may hold later steps than that, from before a restart or a load.
  bool has_gone_back = false;
  bool has_loaded_state = false;
  std::atomic<bool> is_closed = false;
  /// Whether anything has been divided along the model-parallel axes, whose sizes are then fixed.
  mutable std::atomic<bool> has_mesh = false;

  /// Takes the sizes of the model-parallel axes. Throws if they do not divide the ranks, or come
  /// too late.
  void set_mesh(const Settings& sizes);
  /// The ranks of one stage of a pipeline. They are neighbours.
  int stage_size() const { return membership.size / settings.pp_size; }
  int reader_count() const { return stage_size() / settings.cp_size / settings.tp_size; }
  /// The data-parallel rank of a rank of the job.
  int reader_of(int rank) const {
    return rank % stage_size() / settings.cp_size / settings.tp_size;
  }
  /// The data-parallel rank in the widest open job, or before there is one, by the launcher's
  /// variables.
  static int present_reader();
  /// How many data-parallel ranks share one copy of a model under those settings.
  int default_shard_size(const Settings& chosen) const;
  /// The mesh of a model of which `dp_shard` data-parallel ranks share one copy. `all` is `world`,
  /// or some of its stages, and may be labelled.
  core::Mesh mesh(core::ProcessGroup& all, int dp_shard) const;
  /// The ranks that divide the data among them.
  core::ProcessGroup& data_parallel() const;
  /// Those that read the same rows as this one.
  core::ProcessGroup& model_parallel() const;
  /// Those that differ from this one only along one of the model-parallel axes.
  core::ProcessGroup& along(std::string_view axis) const;
  /// Those of this rank's stage.
  core::ProcessGroup& stage() const;

  using Connect =
      std::function<std::unique_ptr<core::Transport>(const Settings&, const core::Membership&)>;

  /// Chooses the device and the back end.
  static std::unique_ptr<core::Transport> connect_as_set(const Settings& settings,
                                                         const core::Membership& membership);
  /// For a loss that a destructor finds: says so now. In the launcher's job it also turns an exit
  /// status of 0 into 1.
  void fail_at_exit(const std::string& message) const;
  /// Unless an exception is on its way, it may wait for the other ranks.
  void close() noexcept;

  /// Collective. Meets the other ranks.
  static Job& join(Settings settings, core::Membership membership,
                   const Connect& connect = connect_as_set);
  /// That of the launcher's variables. The first call joins it.
  static Job& of_this_process(const Connect& connect = connect_as_set);
  static Job& of(const core::ProcessGroup& group);
};

}  // namespace muster::detail

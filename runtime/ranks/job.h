#pragma once

#include <atomic>
#include <memory>

#include "base/settings.h"
#include "core/comm/membership.h"
#include "core/comm/mesh.h"
#include "core/comm/transport.h"

namespace muster::detail {

/// What is true of the whole process: which rank it is, and how it reaches the others.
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

  /// Whether anything has been divided along the tensor axis, whose size is then fixed.
  mutable std::atomic<bool> has_mesh = false;

  /// Throws if that does not divide the ranks, or comes too late.
  void set_tp_size(int size);
  /// That of the job, or before the ranks have met, of the launcher's settings.
  static int present_tp_size();
  /// How many data-parallel ranks share one copy of a model under those settings.
  int default_shard_size(const Settings& chosen) const;
  /// The mesh of a model of which `dp_shard` data-parallel ranks share one copy. `all` is `world`,
  /// or a labelled form of it.
  core::Mesh mesh(core::ProcessGroup& all, int dp_shard) const;
  /// The ranks that divide the data among them. Tensor-parallel ranks read the same.
  core::ProcessGroup& data_parallel() const;
  core::ProcessGroup& tensor_parallel() const;

  using Connect =
      std::function<std::unique_ptr<core::Transport>(const Settings&, const core::Membership&)>;

  /// Chooses the device and the back end.
  static std::unique_ptr<core::Transport> connect_as_set(const Settings& settings,
                                                         const core::Membership& membership);
  /// For a loss that a destructor finds: says so now, and turns an exit status of 0 into 1.
  static void fail_at_exit(const std::string& message);
  /// The first call meets the other ranks.
  static Job& of_this_process(const Connect& connect = connect_as_set);
};

}  // namespace muster::detail

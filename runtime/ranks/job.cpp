#include "runtime/ranks/job.h"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <future>

#include <algorithm>
#include "base/error_channel.h"
#include "base/fail.h"
#include "base/mesh_sizes.h"
#include "base/table.h"
#include "base/text.h"
#include "core/comm/device/gpus.h"
#include "core/comm/mpi/mpi_transport.h"
#include "core/comm/shm/shm_transport.h"
#include "core/comm/tcp/tcp_transport.h"
#include "core/text.h"
#include "muster/error.h"
#include "muster/run.h"
#include "runtime/ranks/shard_size.h"
#include "runtime/ranks/takeover.h"

namespace muster::detail {
namespace {

bool wants_gpus(const Settings& settings) {
  if (settings.backend == Backend::kNccl || !settings.gpu_ids.empty()) return true;
  return settings.may_use_gpus() && core::usable_gpus() > 0;
}

void mention_idle_gpus(const Settings& settings) {
  if (settings.cpu || !std::filesystem::exists("/dev/nvidiactl")) return;
  core::warn(settings.may_use_gpus()
                 ? "training on the CPU: this machine has a GPU driver, but the program sees no "
                   "GPU or was built without CUDA; --cpu silences this"
                 : "training on the CPU, as this --backend does; --cpu silences this");
}

/// Each holds 1024 processors.
using ProcessorSets = std::array<cpu_set_t, 8>;

int processors_of_this_thread() {
  ProcessorSets sets{};
  ::sched_getaffinity(0, sizeof sets, sets.data());
  return CPU_COUNT_S(sizeof sets, sets.data());
}

/// A thread that asks for all gets those of its cgroup.
int processors_if_unbound() {
  const auto unbind_and_count = [] {
    ProcessorSets sets;
    std::memset(sets.data(), 0xff, sizeof sets);
    ::sched_setaffinity(0, sizeof sets, sets.data());
    return processors_of_this_thread();
  };
  return std::async(std::launch::async, unbind_and_count).get();
}

void mention_idle_cores(const core::Membership& membership) {
  const bool is_under_plain_mpirun = environment_variable("OMPI_COMM_WORLD_SIZE") &&
                                     !environment_variable(error_channel::kVariable);
  if (!is_under_plain_mpirun || membership.rank != 0) return;
  const int own = processors_of_this_thread();
  const int all = processors_if_unbound();
  if (own >= all / membership.local_size) return;
  core::warn(fmt::format(
      "each rank is bound to only {} of this machine's {} processors, as mpirun does by default, "
      "and the rest stay idle. Give mpirun --bind-to none, or use muster launch --backend mpi",
      own, all));
}

/// Empty unless `fail_at_exit` was called. It outlasts every destructor.
std::string& late_failure() {
  static auto* const message = new std::string;
  return *message;
}

/// Only a normal end counts. After an error, a rank ends without waiting for anybody.
void leave_at_exit(Job& job) {
  static const pid_t owner = ::getpid();
  const auto leave = [](int status, void* transport) {
    if (status != 0 || ::getpid() != owner) return;
    // The last collectives may yet fail, and then the status that the program chose is untrue.
    const int error = run([&] {
      static_cast<core::Transport*>(transport)->leave();
      if (!late_failure().empty()) throw Error(late_failure());
    });
    if (error != 0) std::_Exit(error);
  };
  ::on_exit(leave, job.transport.get());
}

struct AllJobs {
  std::mutex mutex;
  /// In the order in which they were joined.
  std::vector<Job*> jobs;
  std::atomic<const Job*> of_launcher = nullptr;

  static AllJobs& get() {
    static auto* const all = new AllJobs;
    return *all;
  }
};

/// The allocator and the kernels are the program's, unless it or its launcher says otherwise.
Settings settings_of_this_process() {
  Settings settings = settings_from_environment();
  const auto is_asked_for = [](const char* name) {
    return is_inside_run() || environment_variable(setting_named(name).variable());
  };
  if (!is_asked_for("cpu_allocator_cache")) settings.cpu_allocator_cache = false;
  if (!is_asked_for("cpu_matmul")) settings.cpu_matmul = CpuMatmul::kLibtorch;
  return settings;
}

Job* join_launchers_job(const Job::Connect& connect) {
  const Settings settings = settings_of_this_process();
  const auto announce_and_connect = [&](const Settings& chosen, const core::Membership& place) {
    mention_idle_cores(place);
    if (place.size > 1 || chosen.is_elastic()) error_channel::send({&error_channel::kArrived, 1});
    return connect(chosen, place);
  };
  Job& job = Job::join(settings, core::Membership::from_environment(), announce_and_connect);
  AllJobs::get().of_launcher = &job;
  job.has_gone_back = environment_variable("TORCHELASTIC_RESTART_COUNT").value_or("0") != "0";
  leave_at_exit(job);
  return &job;
}

}  // namespace

std::unique_ptr<core::Transport> Job::connect_as_set(const Settings& settings,
                                                     const core::Membership& membership) {
  const Seconds timeout(settings.timeout_seconds);
  if (wants_gpus(settings)) return core::make_nccl_transport(membership, timeout);
  if (membership.rank == 0) mention_idle_gpus(settings);
  if (membership.size == 1) return core::make_local_transport(c10::kCPU);
  const bool spans_machines = membership.local_size < membership.size;
  if (settings.backend == Backend::kMpi ||
      (settings.backend == Backend::kAuto && spans_machines && membership.can_use_mpi)) {
    return core::make_mpi_transport(membership, timeout);
  }
  if (settings.backend == Backend::kTcp || (settings.backend == Backend::kAuto && spans_machines)) {
    return core::make_tcp_transport(membership, timeout);
  }
  return core::make_shm_transport(membership, timeout);
}

void Job::set_mesh(const Settings& sizes) {
  if (std::min({sizes.pp_size, sizes.cp_size, sizes.tp_size}) < 1) {
    fail("pp_size is {}, cp_size {} and tp_size {}; each must be 1 or more", sizes.pp_size,
         sizes.cp_size, sizes.tp_size);
  }
  if (membership.size % sizes.model_parallel_size() != 0) {
    fail(
        "{} does not divide the job's {} ranks; start it with muster launch --num-processes {} or "
        "a multiple of that, or {}",
        mesh_flags(sizes), membership.size, sizes.model_parallel_size(),
        meshes_that_fit(sizes, membership.size));
  }
  if (has_mesh && mesh_flags(sizes) != mesh_flags(settings)) {
    fail(
        "the ranks have their mesh already, so pp_size, cp_size and tp_size cannot change; give "
        "them to the program's first Accelerator, and make that before any loader");
  }
  settings.pp_size = sizes.pp_size;
  settings.cp_size = sizes.cp_size;
  settings.tp_size = sizes.tp_size;
}

int Job::present_reader() {
  AllJobs& all = AllJobs::get();
  const std::scoped_lock lock(all.mutex);
  const auto readers = [](const Job* job) { return job->is_closed ? 0 : job->reader_count(); };
  const auto widest = std::ranges::max_element(all.jobs, {}, readers);
  // The launcher's may be still to come.
  if (widest != all.jobs.end() && (readers(*widest) > 1 || all.of_launcher != nullptr)) {
    return (*widest)->reader_of((*widest)->membership.rank);
  }
  Job to_come{settings_from_environment(), core::Membership::from_environment()};
  to_come.set_mesh(to_come.settings);
  return to_come.reader_of(to_come.membership.rank);
}

int Job::default_shard_size(const Settings& chosen) const {
  const int ranks = reader_count();
  const int size =
      shard_size_under(chosen, ranks, membership.local_size / settings.cp_size / settings.tp_size);
  if (ranks % size != 0) {
    fail(
        "{} ranks do not divide into shard groups of {}; give an --fsdp-shard-size that divides {}",
        ranks, size, ranks);
  }
  return size;
}

core::Mesh Job::mesh(core::ProcessGroup& all, int dp_shard) const {
  has_mesh = true;
  return {all,
          {{std::string(core::kPipelineAxis), all.size() / stage_size()},
           {std::string(core::kReplicateAxis), reader_count() / dp_shard},
           {std::string(core::kShardAxis), dp_shard},
           {std::string(core::kContextAxis), settings.cp_size},
           {std::string(core::kTensorAxis), settings.tp_size}}};
}

core::ProcessGroup& Job::data_parallel() const {
  has_mesh = true;
  return settings.model_parallel_size() == 1 ? *world : along(core::kReplicateAxis);
}

core::ProcessGroup& Job::model_parallel() const {
  return mesh(*world, 1).group({core::kPipelineAxis, core::kContextAxis, core::kTensorAxis});
}

core::ProcessGroup& Job::along(std::string_view axis) const {
  return mesh(*world, 1).group({axis});
}

core::ProcessGroup& Job::stage() const {
  return mesh(*world, 1).group({core::kReplicateAxis, core::kContextAxis, core::kTensorAxis});
}

void Job::fail_at_exit(const std::string& message) const {
  if (membership.rank == 0) core::warn(message);
  // A program that catches the exception has had its failure, and may well recover.
  if (this == AllJobs::get().of_launcher && std::uncaught_exceptions() == 0) {
    late_failure() = message;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if not even a message can be allocated.
void Job::close() noexcept {
  is_closed = true;
  try {
    transport->close(/*after_error=*/std::uncaught_exceptions() > 0);
  } catch (const std::exception& error) {
    core::warn("the ranks did not part cleanly: " + core::plain_message(error));
  }
  signal_handlers.reset();
  gpu_kernels.reset();
  cpu_kernels.reset();
  cpu_allocator.reset();
}

Job& Job::join(Settings settings, core::Membership membership, const Connect& connect) {
  auto job = std::make_unique<Job>(std::move(settings), std::move(membership));
  check_consistent(job->settings);
  job->set_mesh(job->settings);
  if (job->settings.cpu_allocator_cache) job->cpu_allocator = take_cpu_allocator();
  if (job->settings.cpu_matmul != CpuMatmul::kLibtorch) {
    job->cpu_kernels = take_cpu_kernels(job->settings.cpu_matmul);
  }
  if (job->settings.gpu_kernels) job->gpu_kernels = take_gpu_kernels();
  job->transport = connect(job->settings, job->membership);
  job->world = &job->transport->world();
  AllJobs& all = AllJobs::get();
  const std::scoped_lock lock(all.mutex);
  return *all.jobs.emplace_back(job.release());
}

Job& Job::of_this_process(const Connect& connect) {
  // Never closed, so that no destructor waits for another rank.
  static Job* const job = join_launchers_job(connect);
  return *job;
}

Job& Job::of(const core::ProcessGroup& group) {
  AllJobs& all = AllJobs::get();
  const std::scoped_lock lock(all.mutex);
  return **std::ranges::find(
      all.jobs, &group.transport(),
      [](const Job* job) -> const core::Transport* { return job->transport.get(); });
}

}  // namespace muster::detail

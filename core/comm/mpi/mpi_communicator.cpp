#include "core/comm/mpi/mpi_communicator.h"

#include "core/comm/mpi/exchange.h"
#include "core/comm/waiting.h"
#include "core/comm/worker.h"
#include "settings/error_channel.h"
#include "settings/fail.h"
#include "settings/text.h"

namespace muster::core {
namespace {

constexpr const char* kHowToStart =
    "start the job with muster launch --backend mpi, with Open MPI's mpirun, or with srun "
    "--mpi=pmix";

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(const Membership& membership, Seconds timeout)
      : Communicator(membership.rank, membership.size, c10::kCPU), timeout_(timeout) {}

  /// On the worker, because MPI must be ended by the thread that started it.
  std::future<void> start_connecting() {
    return worker_.start([this] { connect(); });
  }

  Work start(Collective op) override { return Work(worker_.start(task_for(std::move(op)))); }
  void run(Collective op) override {
    const Traced traced(Activity::kWaiting, kWaitingName);
    worker_.run(task_for(std::move(op)));
  }

  // mpirun takes a rank that ends without `MPI_Finalize` for a failure, and kills the others.
  void leave() override {
    // muster launch has told it not to, so there a rank need not wait for ever.
    const Seconds limit =
        environment_variable(error_channel::kVariable) ? timeout_ : Seconds::max();
    worker_
        .start([&] {
          int has_ended = 0;
          MPI_Finalized(&has_ended);
          if (has_ended == 0 && channel_->leave(limit) && owns_mpi_) MPI_Finalize();
        })
        .wait();
  }

 private:
  void connect() {
    const std::string call = "meeting the other ranks";
    int is_running = 0;
    int level = 0;
    MPI_Initialized(&is_running);
    owns_mpi_ = is_running == 0;
    mpi::check(owns_mpi_ ? MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level)
                         : MPI_Query_thread(&level),
               call);
    if (level < MPI_THREAD_MULTIPLE) {
      fail(
          "Muster calls MPI from a thread of its own; if the program starts MPI itself, it must "
          "use MPI_Init_thread with MPI_THREAD_MULTIPLE");
    }
    int mpi_rank = 0;
    int mpi_size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &mpi_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &mpi_size);
    if (mpi_rank != rank() || mpi_size != size()) {
      fail("this is rank {} of {}, but to MPI it is rank {} of {}; {}", rank(), size(), mpi_rank,
           mpi_size, kHowToStart);
    }
    // A communicator of its own keeps Muster's messages from the program's.
    MPI_Comm world = MPI_COMM_NULL;
    mpi::check(MPI_Comm_dup(MPI_COMM_WORLD, &world), call);
    MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    channel_.emplace(world, rank(), size(), timeout_);
  }

  std::function<void()> task_for(Collective op) {
    check(op);
    return [this, op = std::move(op)] { mpi::exchange(*channel_, op, scratch_); };
  }

  Seconds timeout_;
  bool owns_mpi_ = false;
  std::optional<mpi::Channel> channel_;
  std::vector<std::byte> scratch_;
  Worker worker_;
};

}  // namespace

std::unique_ptr<Communicator> make_mpi_communicator(const Membership& membership, Seconds timeout) {
  if (!membership.can_use_mpi) {
    fail("the ranks were not started in a way that MPI knows; {}", kHowToStart);
  }
  auto communicator = std::make_unique<MpiCommunicator>(membership, timeout);
  std::future<void> connected = communicator->start_connecting();
  for (Patience patience(timeout); connected.wait_for(Seconds(0.1)) != std::future_status::ready;) {
    if (!patience.has_run_out()) continue;
    // Nothing can call its thread back out of MPI, so destroying it would hang.
    [[maybe_unused]] const Communicator* abandoned = communicator.release();
    fail(
        "MPI did not connect the ranks within {} s; every rank must make a muster::Accelerator, "
        "and reach the others. If one is only slow, raise --timeout",
        timeout.count());
  }
  connected.get();
  return communicator;
}

}  // namespace muster::core

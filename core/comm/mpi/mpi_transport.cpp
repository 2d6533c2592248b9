#include "core/comm/mpi/mpi_transport.h"

#include "base/error_channel.h"
#include "base/fail.h"
#include "base/text.h"
#include "core/comm/host_transport.h"
#include "core/comm/mpi/exchange.h"
#include "core/comm/waiting.h"

namespace muster::core {
namespace {

constexpr const char* kHowToStart =
    "start the job with muster launch --backend mpi, with Open MPI's mpirun, or with srun "
    "--mpi=pmix";

[[noreturn]] void fail_unconnected(Seconds timeout) {
  fail(
      "MPI did not connect the ranks within {} s; every rank must make a muster::Accelerator, and "
      "reach the others and mpirun. If one is only slow, raise --timeout",
      timeout.count());
}

bool is_done_within(const std::future<void>& work, Seconds timeout) {
  for (Deadline deadline(timeout); work.wait_for(Seconds(0.1)) != std::future_status::ready;) {
    if (deadline.has_run_out()) return false;
  }
  return true;
}

// Note [MPI and threads]
// Muster's own calls never overlap, so it asks for MPI_THREAD_SERIALIZED: some networks are not
// used at a higher level. A program that has started MPI makes calls of its own. Unless it has
// allowed those to overlap with ours, each collective is done on the thread that starts it.
class MpiTransport final : public HostTransport {
 public:
  MpiTransport(const Membership& membership, Seconds timeout)
      : HostTransport(membership.rank, membership.size),
        timeout_(timeout),
        given_(membership.mpi_communicator) {
    int is_running = 0;
    MPI_Initialized(&is_running);
    owns_mpi_ = is_running == 0;
    if (!owns_mpi_) mpi::check(MPI_Query_thread(&level_), kMeetingCall);
  }
  ~MpiTransport() override { stop_worker(); }

  /// Returns false if the worker is stuck in MPI, from where nothing can call it back.
  bool connect() {
    if (!owns_mpi_) {
      open_channel();
      return true;
    }
    // On the worker, because MPI must be ended by the thread that started it.
    std::future<void> connected = worker().start([this] {
      start_mpi();
      open_channel();
    });
    if (!is_done_within(connected, timeout_)) return false;
    connected.get();
    return true;
  }

  // mpirun takes a rank that ends without `MPI_Finalize` for a failure, and kills the others.
  void leave() override {
    int has_ended = 0;
    MPI_Finalized(&has_ended);
    if (has_ended != 0 || !all_leave(time_to_leave()) || !owns_mpi_) return;
    if (is_done_within(worker().start([] { MPI_Finalize(); }), timeout_)) return;
    fail(
        "all ranks have done their work, but MPI did not shut down within {} s. mpirun or one of "
        "its daemons is stuck: it may be suspended, or another program connected to its port",
        timeout_.count());
  }

 private:
  bool may_overlap() const override { return owns_mpi_ || level_ == MPI_THREAD_MULTIPLE; }

  void start_mpi() {
    mpi::check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level_), kMeetingCall);
    if (level_ < MPI_THREAD_SERIALIZED) {
      fail("this MPI was built without MPI_THREAD_SERIALIZED; install one that supports threads");
    }
  }

  void require_permitted_thread() const {
    if (level_ >= MPI_THREAD_SERIALIZED) return;
    int is_main = 0;
    MPI_Is_thread_main(&is_main);
    if (is_main != 0) return;
    fail(
        "the program has started MPI for one thread, but uses Muster on another; start it with "
        "MPI_Init_thread and MPI_THREAD_SERIALIZED");
  }

  void open_channel() {
    require_permitted_thread();
    int mpi_rank = 0;
    int mpi_size = 0;
    MPI_Comm ranks = given_ ? MPI_Comm_f2c(*given_) : MPI_COMM_WORLD;
    MPI_Comm_rank(ranks, &mpi_rank);
    MPI_Comm_size(ranks, &mpi_size);
    if (mpi_rank != world().rank() || mpi_size != world().size()) {
      fail("this is rank {} of {}, but to MPI it is rank {} of {}; {}", world().rank(),
           world().size(), mpi_rank, mpi_size, kHowToStart);
    }
    // A communicator of its own keeps Muster's messages from the program's. This cannot be
    // cancelled, so MPI may write the result after we have given up.
    comm_ = new MPI_Comm(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    mpi::check(MPI_Comm_idup(ranks, comm_, &request), kMeetingCall);
    int is_done = 0;
    for (Deadline deadline(timeout_); is_done == 0; deadline.nap(std::chrono::milliseconds(1))) {
      if (deadline.has_run_out()) fail_unconnected(timeout_);
      mpi::check(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), kMeetingCall);
    }
    MPI_Comm_set_errhandler(*comm_, MPI_ERRORS_RETURN);
    channel_.emplace(*comm_, world().members(), timeout_);
  }

  /// muster launch has told mpirun to kill nobody, so there a rank need not outwait a busy one.
  Seconds time_to_leave() const {
    return environment_variable(error_channel::kVariable) ? timeout_ : Seconds::max();
  }

  void disconnect(bool after_error) override {
    int has_ended = 0;
    MPI_Finalized(&has_ended);
    // A communicator that may still get messages is kept, since the next could take them for its
    // own.
    if (has_ended == 0 && all_leave(after_error ? Seconds(0) : timeout_)) MPI_Comm_free(comm_);
    stop_worker();
    scratch_ = {};
  }

  /// Waits for the other ranks to end too. False if they do not, or if a call has failed before.
  bool all_leave(Seconds limit) try {
    bool all_do = false;
    worker().run([&] {
      require_permitted_thread();
      all_do = channel_->leave(limit);
    });
    return all_do;
  } catch (const Error&) {
    return false;
  }

  void exchange(const Members& members, const Collective& op) override {
    require_permitted_thread();
    try {
      mpi::exchange(*channel_, members, op, scratch_);
    } catch (...) {
      channel_->cancel();
      failed_ = op;
      throw;
    }
  }

  Seconds timeout_;
  std::optional<int> given_;
  /// Never deleted.
  MPI_Comm* comm_ = nullptr;
  bool owns_mpi_ = false;
  int level_ = MPI_THREAD_SINGLE;
  std::optional<mpi::Channel> channel_;
  std::vector<std::byte> scratch_;
  /// Keeps the tensors that MPI may still be using.
  Collective failed_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(const Membership& membership, Seconds timeout) {
  if (!membership.can_use_mpi) {
    fail("the ranks were not started in a way that MPI knows; {}", kHowToStart);
  }
  auto transport = std::make_unique<MpiTransport>(membership, timeout);
  if (transport->connect()) return transport;
  // Destroying it would wait for its thread.
  [[maybe_unused]] const Transport* abandoned = transport.release();
  fail_unconnected(timeout);
}

}  // namespace muster::core

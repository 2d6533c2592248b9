#pragma once

#include <c10/util/intrusive_ptr.h>

#include <map>
#include <memory>
#include <string>

namespace c10d {
class Store;
}  // namespace c10d

namespace muster {
namespace detail {
struct Job;
}  // namespace detail

/// Settings by the keys of a config file, as in `{{"use_fsdp", "true"}}`. What is left out has its
/// default, but `cpu_allocator_cache` and `cpu_matmul` leave LibTorch as it is.
using WorldSettings = std::map<std::string, std::string>;

/// Where some ranks meet. Fill it by field name.
struct WorldAddress {
  /// This process's number, from 0.
  int rank = 0;
  /// How many ranks there are.
  int size = 1;
  /// Rank 0's machine.
  std::string host = "127.0.0.1";
  /// A free port there, which rank 0 listens on.
  int port = 0;
  /// This rank's number on its machine, and the ranks there. 0 ranks: all are on one machine.
  int local_rank = 0;
  int local_size = 0;
  /// What the ranks prove to each other. Empty: the file `secret_file`, or else the user's own.
  std::string secret{};
};

/// Processes that train together, for a program that starts them itself. Give it to an
/// `Accelerator`. A process may be in any number of worlds, in turn or at once.
///
/// It is a handle. When the last copy and the last accelerator on it have gone, the ranks part,
/// and what the settings took of the process is given back. Under MPI and NCCL that waits for the
/// other ranks, unless an exception is on its way.
class World {
 public:
  /// Collective the first time. The job of `muster launch`, torchrun, mpirun or srun, with the
  /// settings of the environment. It lasts as long as the process.
  static World from_launcher();
  /// This process by itself, whatever its variables say.
  static World alone(const WorldSettings& settings = {});
  /// Collective.
  static World from_address(const WorldAddress& address, const WorldSettings& settings = {});
  /// Collective. The ranks find each other through a store of the program's own, which is not
  /// needed afterwards. They must share the secret file.
  static World from_store(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                          const WorldSettings& settings = {});
  /// Collective. The ranks of an MPI communicator, by its Fortran handle. In C++, include
  /// `<muster/mpi.h>` and call `world_from_mpi`.
  static World from_mpi(int communicator, const WorldSettings& settings = {});

 private:
  friend class PartialState;
  explicit World(std::shared_ptr<detail::Job> job) : job_(std::move(job)) {}

  std::shared_ptr<detail::Job> job_;
};

}  // namespace muster

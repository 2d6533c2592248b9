// A program that uses MPI beside Muster: `mpi-host LEVEL [WHAT]`. With the level
// `none` it leaves starting MPI to Muster. It watches Muster through MPI's profiling interface.

#include <ATen/ops/full.h>
#include <mpi.h>
#include <muster/run.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <future>
#include <iostream>
#include <map>
#include <thread>

#include "runtime/ranks/job.h"

namespace {

const std::map<std::string, int> kLevels = {{"single", MPI_THREAD_SINGLE},
                                            {"funneled", MPI_THREAD_FUNNELED},
                                            {"serialized", MPI_THREAD_SERIALIZED},
                                            {"multiple", MPI_THREAD_MULTIPLE}};
const std::thread::id kMainThread = std::this_thread::get_id();
std::atomic<bool> used_another_thread = false;
std::atomic<int> cancelled = 0;

void sum_ranks(muster::core::ProcessGroup& ranks) {
  const at::Tensor value = at::full({1}, ranks.rank() + 1, at::kInt);
  ranks.start(muster::core::all_reduce("a sum", value, muster::Reduction::kSum)).wait();
  int level = 0;
  MPI_Query_thread(&level);
  for (const auto& [name, number] : kLevels) {
    if (number == level) std::cout << name;
  }
  std::cout << " sum " << value.item<int>() << (used_another_thread ? " behind\n" : " in line\n");
}

/// Rank 0 waits in vain, and goes on.
void outlast_a_stall(muster::core::ProcessGroup& ranks) {
  try {
    if (ranks.rank() == 0) ranks.run(muster::core::barrier("a lonely barrier"));
  } catch (const std::exception& error) {
    std::cout << "cancelled " << cancelled << " before: " << error.what() << '\n';
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

/// The rank's parent is its agent, whose parent is mpirun.
void suspend_mpirun() {
  std::string skipped;
  pid_t mpirun = 0;
  std::ifstream("/proc/" + std::to_string(::getppid()) + "/stat") >> skipped >> skipped >>
      skipped >> mpirun;
  if (mpirun > 1) ::kill(mpirun, SIGSTOP);
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int MPI_Irecv(void* data, int count, MPI_Datatype type, int source, int tag, MPI_Comm world,
              MPI_Request* request) {
  if (std::this_thread::get_id() != kMainThread) used_another_thread = true;
  return PMPI_Irecv(data, count, type, source, tag, world, request);
}

int MPI_Cancel(MPI_Request* request) {
  ++cancelled;
  return PMPI_Cancel(request);
}

int main(int argc, char** argv) {
  return muster::run([&] {
    const std::vector<std::string> words(argv + 1, argv + argc);
    const bool starts_mpi = words.at(0) != "none";
    int level = 0;
    if (starts_mpi) MPI_Init_thread(nullptr, nullptr, kLevels.at(words[0]), &level);
    muster::core::ProcessGroup& ranks = *muster::detail::Job::of_this_process().world;
    if (words.back() == "stalls") {
      outlast_a_stall(ranks);
    } else if (words.back() == "other-thread") {
      std::async(std::launch::async, [&] { sum_ranks(ranks); }).get();
    } else {
      sum_ranks(ranks);
    }
    if (words.back() == "lingers" && ranks.rank() == 0) ::sleep(6);
    if (words.back() == "stops-mpirun" && ranks.rank() == 0) suspend_mpirun();
    if (starts_mpi) MPI_Finalize();
  });
}

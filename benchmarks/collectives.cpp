// One rank of the benchmark of collectives: Muster's, or with the argument `mpi` Open MPI's own.
// With a second argument, it times only the large all-reduce.

#include <fmt/format.h>
#include <mpi.h>
#include <muster/muster.h>
#include <torch/torch.h>

#include <chrono>

#include "runtime/ranks/job.h"

namespace muster {
namespace {

constexpr std::size_t kCalls = 30;

void reduce_by_mpi(const torch::Tensor& data, const torch::Tensor& result) {
  const auto count = static_cast<int>(result.numel());
  if (result.is_same(data)) {
    MPI_Allreduce(MPI_IN_PLACE, data.data_ptr(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  } else {
    MPI_Reduce_scatter_block(data.data_ptr(), result.data_ptr(), count, MPI_FLOAT, MPI_SUM,
                             MPI_COMM_WORLD);
  }
}

double median_seconds(core::ProcessGroup& process_group, bool by_mpi, bool scatters, int mib) {
  const int ranks = process_group.size();
  const torch::Tensor data = process_group.allocate(std::int64_t{mib} << 18, torch::kFloat);
  const torch::Tensor result = scatters ? torch::empty({data.numel() / ranks}) : data;
  std::vector<double> seconds;
  while (seconds.size() < kCalls) {
    data.fill_(process_group.rank() + 1);
    if (by_mpi) {
      MPI_Barrier(MPI_COMM_WORLD);
    } else {
      process_group.run(core::barrier("lining up"));
    }
    const auto start = std::chrono::steady_clock::now();
    if (by_mpi) {
      reduce_by_mpi(data, result);
    } else {
      process_group.run(scatters ? core::reduce_scatter("timing", data, result, Reduction::kSum)
                                 : core::all_reduce("timing", data, Reduction::kSum));
    }
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  if (!result.eq(ranks * (ranks + 1) / 2).all().item<bool>()) throw Error("the sum is wrong");
  std::ranges::sort(seconds);
  return seconds[kCalls / 2];
}

void measure(bool by_mpi, bool is_short) {
  core::ProcessGroup& process_group = *detail::Job::of_this_process().world;
  for (const bool scatters : {false, true}) {
    for (const int mib : {1, 32}) {
      if (is_short && (scatters || mib == 1)) continue;
      const double seconds = median_seconds(process_group, by_mpi, scatters, mib);
      if (process_group.rank() != 0) continue;
      fmt::print("{{\"call\": \"{}\", \"mib\": {}, \"seconds\": {}}}\n",
                 scatters ? "Reduce-scatter" : "All-reduce", mib, seconds);
    }
  }
}

}  // namespace
}  // namespace muster

int main(int argc, char** argv) {
  return muster::run(
      [&] { muster::measure(argc > 1 && std::string_view(argv[1]) == "mpi", argc > 2); });
}

// gather_for_metrics.

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <muster/detail/across_ranks.h>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "runtime/data/loader.h"
#include "runtime/data/loop_position.h"
#include "runtime/ranks/job.h"
#include "runtime/ranks/object_collectives.h"

namespace muster::detail {
namespace {

constexpr const char* kMetricsTag = "gather_for_metrics()";

BatchInfo examples_behind(const Job& job, const Loader* loader) {
  if (loader != nullptr) return loader->handed_out;
  if (const auto loop = present_loop(*job.world)) return loop->batch;
  fail(
      "gather_for_metrics() was called outside of a loop over a prepared loader; for the rows of a "
      "loop that has ended, pass the loader too, and for anything else use gather()");
}

void require_row_for_each_example(const std::vector<RowCount>& counts, std::size_t examples,
                                  const char* subject, int rank) {
  if (counts.empty()) fail("gather_for_metrics() was given no defined tensor and no vector");
  for (const auto& [path, rows] : counts) {
    if (rows == examples) continue;
    fail(
        "gather_for_metrics() needs one row for each example, but on rank {} {} has {} examples "
        "and {} has {}; keep the examples apart, or use gather()",
        rank, subject, examples, path.empty() ? "the value" : path,
        rows ? fmt::format("{} rows", *rows) : "no dimension");
  }
}

}  // namespace

std::vector<std::size_t> gather_real_rows(Job& job, const std::vector<RowCount>& counts,
                                          const Loader* loader) {
  core::SharedFailure failure(*job.world, kMetricsTag);
  BatchInfo info;
  failure.attempt([&] {
    info = examples_behind(job, loader);
    require_row_for_each_example(counts, info.examples, loader ? "the loop" : "the batch",
                                 job.membership.rank);
  });
  failure.raise_if_any();
  const std::uint64_t epoch = loader ? 0 : present_loop(*job.world)->shared_epoch.value_or(0);
  const auto all =
      core::gather_numbers(job.data_parallel(), kMetricsTag, {info.real_examples, epoch});
  if (const auto [earliest, latest] = std::ranges::minmax(all[1]); earliest != latest) {
    fail(
        "gather_for_metrics() was called in epoch {} on one rank and in epoch {} on another; if "
        "ranks have unequal numbers of batches, loop over join_uneven_inputs(loader)",
        earliest, latest);
  }
  return all[0];
}

std::vector<PackedObject> gather_columns(Job& job, const PackedObject& column,
                                         const std::string& path) {
  return gather_packed(job.data_parallel(), kMetricsTag + path, column);
}

at::Tensor gather_rows(Job& job, const at::Tensor& column, const std::vector<std::size_t>& rows,
                       const std::string& path) {
  std::vector<std::int64_t> sizes = column.sizes().vec();
  sizes.front() = static_cast<std::int64_t>(std::ranges::max(rows));
  core::ProcessGroup& ranks = job.data_parallel();
  sizes.insert(sizes.begin(), ranks.size());
  const at::Tensor all = at::zeros(sizes, column.options());
  std::vector<at::Tensor> real;
  real.reserve(ranks.size());
  for (std::int64_t reader = 0; reader < ranks.size(); ++reader) {
    real.push_back(all[reader].narrow(0, 0, static_cast<std::int64_t>(rows[reader])));
  }
  const at::Tensor& own = real.at(static_cast<std::size_t>(ranks.rank()));
  own.copy_(column.detach().narrow(0, 0, own.size(0)));
  ranks.run(core::all_gather(kMetricsTag + path, all));
  return at::cat(real);
}

}  // namespace muster::detail

#pragma once

#include <muster/data_loader.h>
#include <muster/detail/batch_source.h>

#include "core/comm/process_group.h"
#include "runtime/data/batch_plan.h"

namespace muster::detail {

struct Job;

/// What all handles to a data loader share.
class Loader {
 public:
  /// Collective.
  Loader(core::ProcessGroup& ranks, core::ProcessGroup& same_rows,
         std::unique_ptr<BatchSource> data, const LoaderOptions& chosen);

  /// The job's loaders, in the order in which they were prepared.
  static std::vector<std::shared_ptr<Loader>> all_alive(const Job& job);

  /// Tells them that an optimizer has used the gradients of their present batches.
  static void note_step(const Job& job);

  /// Makes the next loop start there.
  void move_to(const LoaderState& place) { trained = reached = next = place; }
  BatchPlan plan(bool is_joined) const;
  /// This rank, as the plan counts them.
  std::size_t rank() const;
  /// False on all ranks but the first, if that dispatches the batches.
  bool reads() const { return !is_dispatched || (process_group.rank() == 0 && twins.rank() == 0); }
  /// The examples in that many global batches.
  std::uint64_t examples_in(std::size_t batches) const;
  std::size_t batch_count(std::size_t skipped, bool is_joined) const;
  /// For what the dataset and the collate function draw in that epoch.
  std::uint64_t seed_for_draws(const LoaderState& place) const;
  /// Ends the running loop, if there is one.
  void stop_loop();

  /// The data-parallel ranks, and the tensor-parallel ones, which get the same batches.
  core::ProcessGroup& process_group;
  core::ProcessGroup& twins;
  const std::unique_ptr<BatchSource> source;
  const LoaderOptions options;
  const bool is_dispatched;
  /// The size of the data that each rank's batches come from.
  std::vector<std::optional<std::size_t>> sizes;
  bool stream_was_read = false;
  /// Keeps the draws of loaders apart that took their seed from LibTorch. A checkpoint holds it.
  std::uint64_t serial = 0;

  /// Where the next loop starts.
  LoaderState next;
  /// The place after the batch that was handed out last.
  LoaderState reached;
  /// The same, without the batches that no optimizer step has followed yet.
  LoaderState trained;
  std::weak_ptr<Loop> loop;
  /// All batches of the latest loop, taken as one.
  BatchInfo handed_out;
};

}  // namespace muster::detail

#pragma once

#include <muster/data_loader.h>
#include <muster/detail/dataset_source.h>
#include <muster/detail/sampled_dataset.h>
#include <muster/options.h>
#include <muster/process_group.h>
#include <muster/seed.h>
#include <muster/tracker.h>
#include <muster/world.h>

namespace muster {

/// Fill it by field name.
struct PadOptions {
  /// The dimension to pad.
  std::int64_t dim = 0;
  /// The value to pad with.
  at::Scalar pad_index = 0;
  /// Whether the padding goes before the values.
  bool pad_first = false;
};

/// One rank's view of the job, as `muster launch` set it up; with no launcher, a job of one rank.
/// It is the part of `Accelerator` that needs no model.
///
/// Functions marked "collective" must be called by all ranks, in the same order and from one
/// thread. Values may be nested in `Example`, vector, map, tuple, pair and optional, and in any
/// struct for which `tie_members(value)` gives `std::tie` of the members.
class PartialState {
 public:
  /// Collective the first time in a process: the ranks meet here.
  PartialState() : PartialState(World::from_launcher()) {}
  /// The same for ranks that the program has brought together itself.
  explicit PartialState(const World& world);
  /// It owns its trackers, so it is moved and not copied. Any number may be made.
  PartialState(PartialState&&) noexcept = default;
  PartialState& operator=(PartialState&&) noexcept = default;
  ~PartialState() = default;

  /// This rank's number in the job, from 0.
  int process_index() const;
  /// Its number on this machine, from 0.
  int local_process_index() const;
  /// The ranks on all machines together.
  int num_processes() const;
  /// True on rank 0.
  bool is_main_process() const { return process_index() == 0; }
  /// True on the first rank of each machine.
  bool is_local_main_process() const { return local_process_index() == 0; }
  /// True on the rank with the highest number.
  bool is_last_process() const { return process_index() == num_processes() - 1; }
  /// Where prepared models compute.
  c10::Device device() const;

  /// What the launcher was told, by the keys of a config file, as in `{"use_fsdp", "true"}`.
  std::map<std::string, std::string> launch_settings() const;

  /// All ranks.
  ProcessGroup world_group() const;
  /// The ranks that divide the data among them: those of one pipeline stage, tensor slice and part
  /// of a sequence.
  ProcessGroup data_parallel_group() const;
  /// That of the launcher's settings, with the axes `pp`, `dp_replicate`, `dp_shard`, `cp` and
  /// `tp`.
  DeviceMesh device_mesh() const;

  /// Collective. Shares a dataset among the data-parallel ranks. `collate` turns its examples into
  /// a batch.
  template <Dataset Data, typename Collate = detail::DefaultCollate>
  [[nodiscard]] DataLoader<detail::BatchOf<Data, Collate>> prepare(
      Data dataset, const LoaderOptions& options = {}, Collate collate = {});
  /// Collective. The same, with each epoch in the order that the sampler gives. All ranks give the
  /// same sampler, which is for the whole dataset.
  template <IndexedDataset Data, IndexSampler Sampler, typename Collate = detail::DefaultCollate>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): some samplers can only be moved.
  [[nodiscard]] auto prepare(Data dataset, Sampler sampler, const LoaderOptions& options = {},
                             Collate collate = {}) {
    return prepare(detail::SampledDataset(*job_, std::move(dataset), std::move(sampler), options),
                   options, std::move(collate));
  }
  /// On all ranks alike. The same loader, but loops over the result leave out their first batches.
  template <typename Batch>
  [[nodiscard]] DataLoader<Batch> skip_first_batches(DataLoader<Batch> loader, std::size_t count);
  /// The same loader, but loops over the result are collective and equally long on all ranks. Short
  /// batches stay short, and a rank that has run dry gets fillers, which do not count.
  template <typename Batch>
  [[nodiscard]] DataLoader<Batch> join_uneven_inputs(DataLoader<Batch> loader);

  /// Collective. Every rank's tensors, joined along the first dimension in rank order.
  at::Tensor gather(const at::Tensor& tensor);
  /// Collective. The same for each tensor of a nested value.
  template <detail::OnlyTensors T>
  T gather(T tensors);
  /// Collective. Gathers tensors and vectors that have a row for each example of the present
  /// batch, without the rows of examples that only keep the ranks even.
  template <detail::HasRows T>
  T gather_for_metrics(T rows);
  /// Collective. The same for the rows of all batches of the loader's latest loop, in rank order.
  template <detail::HasRows T>
  T gather_for_metrics(T rows, const DataLoaderBase& loader);
  /// Collective. Each rank's value: numbers, strings and tensors, of any sizes.
  template <detail::Sendable T>
  std::vector<T> gather_object(const T& value);
  /// Collective. The value that one rank gave. Those of the others need not have its sizes.
  template <detail::Sendable T>
  [[nodiscard]] T broadcast(const T& value, int from_process = 0);
  /// Collective. New tensors that combine every rank's, element by element.
  at::Tensor reduce(const at::Tensor& tensor, Reduction reduction = Reduction::kSum);
  /// Collective. The same for each tensor of a nested value.
  template <detail::OnlyTensors T>
  T reduce(T tensors, Reduction reduction = Reduction::kSum);
  /// Collective. Pads tensors to the largest size that any rank has in one dimension.
  [[nodiscard]] at::Tensor pad_across_processes(const at::Tensor& tensor,
                                                const PadOptions& options = {});
  /// Collective. The same for each tensor of a nested value.
  template <detail::HoldsTensors T>
  [[nodiscard]] T pad_across_processes(T tensors, const PadOptions& options = {});
  /// This data-parallel rank's run of the rows of tensors and vectors. Padding repeats the last
  /// row.
  template <detail::HasRows T>
  [[nodiscard]] T split_between_processes(T rows, bool apply_padding = false) const;

  /// Collective. Returns once all ranks have called it.
  void wait_for_everyone();
  /// Collective. Calls `body`, which must not communicate, on rank 0 and after that on the others.
  template <std::invocable Body>
  std::invoke_result_t<Body> main_process_first(Body body);
  /// Collective. The same, with the first rank of each machine going first.
  template <std::invocable Body>
  std::invoke_result_t<Body> local_main_process_first(Body body);
  /// Safe in any thread, and in a signal handler.
  void set_trigger();
  /// Collective. Whether any rank has set the trigger since the last check.
  bool check_trigger();
  /// Collective. Calls `body(batch_size)`, with a tenth less each time that a rank runs out of
  /// memory. Returns the size that worked on all ranks.
  std::size_t find_executable_batch_size(const std::function<void(std::size_t)>& body,
                                         std::size_t starting_batch_size = 128);

  /// Prints the parts as one line, on the first rank of each machine.
  void print(const auto&... parts) const;
  /// Prints them on this rank, behind its number.
  void print_with_rank(const auto&... parts) const;
  /// Collective. Rank 0 prints every rank's line, in rank order.
  void print_in_order(const auto&... parts);

  /// Collective. Starts the trackers on rank 0.
  void init_trackers(const std::string& project, const TrackerOptions& options);
  /// After `init_trackers`, gives rank 0's values to the trackers. Those of other ranks are
  /// dropped.
  void log(const LogValues& values, std::int64_t step);
  /// Finishes the trackers. Not collective, and the ranks stay connected.
  void end_training();

 protected:
  detail::Job& job() const { return *job_; }

 private:
  World world_;
  detail::Job* job_;
  std::optional<std::vector<std::shared_ptr<Tracker>>> trackers_;
};

}  // namespace muster

#include <muster/detail/partial_state_templates.h>

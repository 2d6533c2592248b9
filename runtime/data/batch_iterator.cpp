#include "runtime/data/batch_iterator.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "base/fail.h"
#include "core/mixed_seed.h"
#include "core/text.h"
#include "core/torch/default_generators.h"
#include "runtime/data/epoch.h"
#include "runtime/data/prefetcher.h"
#include "runtime/ranks/object_collectives.h"

namespace muster::detail {
namespace {

struct Step {
  /// The sizes of this global batch and of the one after it.
  std::size_t size = 0;
  std::size_t following = 0;
  /// By rank. Null where a rank gets nothing, or reads for itself.
  std::vector<Erased> batches;
  /// In place of those, for a global batch that would be filled: only its loop knows whether to.
  std::function<std::vector<Erased>(bool)> read_later;
  /// Whether it would have been filled, and was not.
  bool is_shortened = false;
};

class DatasetIterator final : public BatchIterator {
 public:
  DatasetIterator(Loader& loader, const BatchPlan& plan, const LoaderState& start)
      : loader_(loader),
        plan_(plan),
        start_(start),
        seed_(loader.seed_for_draws(start)),
        handed_out_(start.examples),
        read_(start.examples) {
    if (!loader.reads()) return;
    const std::size_t workers = loader.options.num_workers;
    steps_.emplace([this] { return next_task(); }, workers,
                   workers * loader.options.prefetch_factor);
  }

  // A rank can go without only at the last step, so a step with no batch for it is its end.
  LoadedBatch next(bool is_for_training) override {
    if (has_ended_) return {};
    Step step = loader_.is_dispatched ? dispatch(is_for_training) : read(is_for_training);
    has_ended_ = step.following == 0;
    const RankBatch filled = plan_.rank_batch(step.size, loader_.rank());
    if (filled.count == 0) return {};
    LoadedBatch loaded{
        .batch = std::move(step.batches.at(loader_.rank())),
        .info = {.examples = step.is_shortened ? filled.shortened().count : filled.count,
                 .real_examples = filled.real,
                 .is_last = plan_.rank_batch(step.following, loader_.rank()).count == 0}};
    if (const auto all =
            has_ended_ || plan_.fixed_total > 0 ? uneven_total(step.size) : std::nullopt) {
      loaded.share = {filled.real, *all, plan_.batch_size};
    }
    if (step.is_shortened) loaded.filled_size = filled.count;
    handed_out_ += step.size;
    return loaded;
  }

 private:
  /// The real examples of a step, if all ranks take part in it with unequal numbers of them.
  std::optional<std::size_t> uneven_total(std::size_t size) const {
    if (loader_.options.shard) {
      const RankBatch last = plan_.rank_batch(size, plan_.ranks - 1);
      const bool is_uneven = last.count > 0 && last.real * plan_.ranks != size;
      return is_uneven ? std::optional(size) : std::nullopt;
    }
    if (loader_.source->traits().is_stream) return std::nullopt;
    std::size_t total = 0;
    bool is_uneven = false;
    for (const std::optional<std::size_t>& examples : loader_.sizes) {
      const std::size_t left = examples.value() - std::min(examples.value(), handed_out_);
      if (left == 0 || plan_.next_size(left) != left) return std::nullopt;
      total += left;
      is_uneven |= left != size;
    }
    return is_uneven ? std::optional(total) : std::nullopt;
  }

  Step read(bool is_for_training) {
    // So that a batch is the same with and without workers.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Step step = steps_->next().value_or(Step());
    if (step.read_later) {
      step.batches = step.read_later(is_for_training);
      step.is_shortened = is_for_training;
    }
    return step;
  }

  Prefetcher<Step>::Task next_task() {
    const core::GeneratorScope in_order(epoch_generators_);
    if (!epoch_) open();
    if (ahead_.size == 0) return nullptr;
    GlobalBatch batch = std::exchange(ahead_, epoch_->next());
    const std::size_t place = std::exchange(read_, read_ + batch.size);
    return [this, batch = std::move(batch), place, following = ahead_.size] {
      Step step{batch.size, following};
      if (plan_.repeats(batch.size)) {
        step.read_later = [this, batch, place](bool shortens) {
          return make_batches(batch, place, shortens);
        };
      } else {
        step.batches = make_batches(batch, place, /*shortens=*/false);
      }
      return step;
    };
  }

  /// `place` is that of the global batch in its epoch.
  std::vector<Erased> make_batches(const GlobalBatch& batch, std::size_t place,
                                   bool shortens) const {
    std::vector<Erased> batches(plan_.ranks);
    for (std::size_t rank = 0; rank < plan_.ranks; ++rank) {
      const RankBatch rank_batch = plan_.rank_batch(batch.size, rank);
      if (rank_batch.count == 0 || (rank != loader_.rank() && !loader_.is_dispatched)) continue;
      core::Generators generators(core::mixed_seed({seed_, place + rank_batch.first}));
      const core::GeneratorScope own_draws(generators);
      batches[rank] =
          loader_.source->collate(batch.read(shortens ? rank_batch.shortened() : rank_batch));
      if (rank == loader_.rank()) pin(batches[rank]);
      if (loader_.is_dispatched || loader_.options.num_workers > 0) {
        loader_.source->for_each_tensor(batches[rank], own_memory);
      }
    }
    return batches;
  }

  void open() {
    BatchSource& source = *loader_.source;
    const LoaderOptions& options = loader_.options;
    const auto size = loader_.sizes.at(static_cast<std::size_t>(loader_.process_group.rank()));
    epoch_ = source.traits().is_stream
                 ? stream_epoch(source, plan_, start_,
                                options.global_batch_size.value_or(options.batch_size),
                                loader_.stream_was_read)
                 : indexed_epoch(source, plan_, start_, size.value(), options.shuffle);
    ahead_ = epoch_->next();
  }

  void pin(const Erased& batch) const {
    const c10::Device device = loader_.process_group.device();
    if (device.is_cpu() || !loader_.options.pin_memory) return;
    // A new thread would otherwise open a context on the machine's first GPU.
    const c10::DeviceGuard on_own_device(device);
    loader_.source->for_each_tensor(batch, [](at::Tensor& tensor) {
      // Pinning keeps the strides, and cannot fill elements that overlap.
      if (tensor.is_cpu() && tensor.layout() == at::kStrided) {
        tensor =
            (tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()).pin_memory();
      }
    });
  }

  /// Collective. If rank 0 fails to read, all ranks throw.
  Step dispatch(bool is_for_training) {
    using Heading = std::tuple<std::size_t, std::size_t, bool, std::optional<std::string>>;
    const std::string tag = "sending out a batch from rank 0";
    core::ProcessGroup& process_group = loader_.process_group;
    Step step{.batches = std::vector<Erased>(plan_.ranks)};
    std::exception_ptr exception;
    std::optional<std::string> message;
    try {
      if (steps_) step = read(is_for_training);
    } catch (const std::exception& error) {
      exception = std::current_exception();
      message = core::plain_message(error);
    }
    // It goes to the first rank of each tensor-parallel group, which passes it on.
    core::ProcessGroup& twins = loader_.twins;
    const std::shared_ptr<void> series = process_group.announce_series();
    PackedObject heading =
        pack_object(Heading(step.size, step.following, step.is_shortened, message));
    if (twins.rank() == 0) heading = send_packed(process_group, tag, heading, 0);
    if (twins.size() > 1) heading = send_packed(twins, tag, heading, 0);
    std::tie(step.size, step.following, step.is_shortened, message) = heading.take<Heading>();
    if (exception) std::rethrow_exception(exception);
    if (message) throw Error(*message);

    for (std::size_t rank = 1; twins.rank() == 0 && rank < plan_.ranks; ++rank) {
      if (plan_.rank_batch(step.size, rank).count == 0) break;
      PackedObject packed = steps_ ? loader_.source->pack(step.batches[rank]) : PackedObject();
      packed = send_packed(process_group, tag, packed, 0, static_cast<int>(rank));
      if (rank == loader_.rank()) step.batches[rank] = loader_.source->unpack(std::move(packed));
    }
    if (twins.size() > 1 && plan_.rank_batch(step.size, loader_.rank()).count > 0) {
      Erased& own = step.batches[loader_.rank()];
      PackedObject packed = send_packed(
          twins, tag, twins.rank() == 0 ? loader_.source->pack(own) : PackedObject(), 0);
      if (twins.rank() != 0) own = loader_.source->unpack(std::move(packed));
    }
    return step;
  }

  Loader& loader_;
  BatchPlan plan_;
  LoaderState start_;
  std::uint64_t seed_;
  bool has_ended_ = false;
  std::size_t handed_out_;
  // Only `next_task` changes these four.
  std::size_t read_;
  /// For `set_epoch`, `reset` and a stream's reads, which come in one order, also after a resume.
  core::Generators epoch_generators_{seed_};
  std::unique_ptr<Epoch> epoch_;
  GlobalBatch ahead_;
  /// Last, because its threads use the rest. Empty on a rank that does not read.
  std::optional<Prefetcher<Step>> steps_;
};

}  // namespace

std::unique_ptr<BatchIterator> make_iterator(Loader& loader, const BatchPlan& plan,
                                             const LoaderState& start) {
  return std::make_unique<DatasetIterator>(loader, plan, start);
}

}  // namespace muster::detail

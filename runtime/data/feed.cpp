#include "runtime/data/feed.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "core/text.h"
#include "runtime/data/epoch.h"
#include "runtime/data/prefetcher.h"
#include "runtime/ranks/post.h"
#include "settings/fail.h"

namespace muster::detail {
namespace {

struct Step {
  /// The sizes of this global batch and of the one after it.
  std::size_t size = 0;
  std::size_t following = 0;
  /// By rank. Null where a rank gets nothing, or reads for itself.
  std::vector<Erased> batches;
};

class DatasetFeed final : public Feed {
 public:
  DatasetFeed(Loader& loader, const BatchPlan& plan, const LoaderState& start)
      : loader_(loader), plan_(plan), start_(start) {
    if (loader.is_dispatched && loader.rank() != 0) return;
    const std::size_t workers = loader.options.num_workers;
    steps_.emplace([this] { return next_task(); }, workers,
                   workers * loader.options.prefetch_factor);
  }

  // A rank can go without only at the last step, so a step with no batch for it is its end.
  Delivery next() override {
    if (has_ended_) return {};
    Step step = loader_.is_dispatched ? dispatch() : read();
    has_ended_ = step.following == 0;
    const Portion own = plan_.portion(step.size, loader_.rank());
    if (own.count == 0) return {};
    return {.batch = std::move(step.batches.at(loader_.rank())),
            .info = {.examples = own.count,
                     .real_examples = own.real,
                     .is_last = plan_.portion(step.following, loader_.rank()).count == 0}};
  }

 private:
  Step read() {
    // So that a batch is the same with and without workers.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return steps_->next().value_or(Step());
  }

  Prefetcher<Step>::Task next_task() {
    if (!epoch_) open();
    if (ahead_.size == 0) return nullptr;
    GlobalBatch batch = std::exchange(ahead_, epoch_->next());
    return [this, batch = std::move(batch), following = ahead_.size] {
      Step step{batch.size, following, std::vector<Erased>(plan_.ranks)};
      for (std::size_t rank = 0; rank < plan_.ranks; ++rank) {
        const Portion portion = plan_.portion(batch.size, rank);
        if (portion.count == 0 || (rank != loader_.rank() && !loader_.is_dispatched)) continue;
        step.batches[rank] = loader_.source->collate(batch.read(portion));
        if (rank == loader_.rank()) pin(step.batches[rank]);
      }
      return step;
    };
  }

  void open() {
    BatchSource& source = *loader_.source;
    const LoaderOptions& options = loader_.options;
    const auto size = loader_.sizes.at(static_cast<std::size_t>(loader_.communicator.rank()));
    epoch_ = source.traits().is_stream
                 ? stream_epoch(source, plan_, start_, options.batch_size, loader_.stream_was_read)
                 : indexed_epoch(source, plan_, start_, size.value(), options.shuffle);
    ahead_ = epoch_->next();
  }

  void pin(const Erased& batch) const {
    const c10::Device device = loader_.communicator.device();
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
  Step dispatch() {
    using Heading = std::tuple<std::size_t, std::size_t, std::optional<std::string>>;
    const std::string purpose = "sending out a batch from rank 0";
    core::Communicator& communicator = loader_.communicator;
    Step step{.batches = std::vector<Erased>(plan_.ranks)};
    std::exception_ptr exception;
    std::optional<std::string> message;
    try {
      if (steps_) step = read();
    } catch (const std::exception& error) {
      exception = std::current_exception();
      message = core::plain_message(error);
    }
    const Parcel heading = parcel_of(Heading(step.size, step.following, message));
    std::tie(step.size, step.following, message) =
        send_parcel(communicator, purpose, heading, 0).take<Heading>();
    if (exception) std::rethrow_exception(exception);
    if (message) throw Error(*message);

    for (std::size_t rank = 1; rank < plan_.ranks; ++rank) {
      if (plan_.portion(step.size, rank).count == 0) break;
      Parcel parcel = steps_ ? loader_.source->pack(step.batches[rank]) : Parcel();
      parcel = send_parcel(communicator, purpose, parcel, 0, static_cast<int>(rank));
      if (rank == loader_.rank()) step.batches[rank] = loader_.source->unpack(std::move(parcel));
    }
    return step;
  }

  Loader& loader_;
  BatchPlan plan_;
  LoaderState start_;
  bool has_ended_ = false;
  // Only `next_task` changes these two.
  std::unique_ptr<Epoch> epoch_;
  GlobalBatch ahead_;
  /// Last, because its threads use the rest. Empty on a rank that does not read.
  std::optional<Prefetcher<Step>> steps_;
};

}  // namespace

std::unique_ptr<Feed> make_feed(Loader& loader, const BatchPlan& plan, const LoaderState& start) {
  return std::make_unique<DatasetFeed>(loader, plan, start);
}

}  // namespace muster::detail

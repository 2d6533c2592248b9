#include "runtime/data/loop.h"

#include <c10/core/GradMode.h>

#include "base/fail.h"
#include "core/trace.h"
#include "runtime/ranks/prepared_parameters.h"
#include "runtime/ranks/random_streams.h"

namespace muster::detail {
namespace {

bool can_train_now() { return c10::GradMode::is_enabled() && any_prepared_parameter(); }

}  // namespace

Loop::Loop(std::shared_ptr<Loader> loader, const LoaderState& start, bool is_joined)
    : loader_(std::move(loader)),
      place_(start),
      is_joined_(is_joined),
      iterator_(make_iterator(*loader_, loader_->plan(is_joined), start)) {
  if (is_joined) iterator_ = join_iterator(*loader_, std::move(iterator_));
}

Erased Loop::next() {
  if (is_abandoned_) {
    fail(
        "a loop over a data loader cannot go on after a newer one has started over the same "
        "loader; prepare a second loader for the inner loop");
  }
  if (!iterator_) return nullptr;
  const core::Traced traced(core::Activity::kData, "next batch");
  // These are put back only if the loop goes on.
  const std::shared_ptr<void> own_noise = std::move(own_noise_);
  std::shared_ptr<LoopPosition> position = std::move(position_);
  std::unique_ptr<BatchIterator> iterator = std::move(iterator_);
  const bool is_for_training = note_request();
  const LoadedBatch loaded = iterator->next(is_for_training);
  if (!loaded.batch) {
    loader_->move_to(loader_->next);
    return nullptr;
  }
  const c10::Device device = loader_->process_group.device();
  loader_->source->for_each_tensor(loaded.batch, [&](at::Tensor& tensor) {
    const bool need_not_wait = loader_->options.pin_memory && !device.is_cpu();
    tensor = tensor.to(device, tensor.scalar_type(), need_not_wait);
  });
  position_ = position ? std::move(position) : start_loop();
  iterator_ = std::move(iterator);
  own_noise_ = random_streams::part_for_batch(loader_->process_group);
  record(loaded, is_for_training);
  return loaded.batch;
}

bool Loop::note_request() {
  const std::uint64_t before = std::exchange(passes_, backward_passes());
  const bool has_trained = passes_ != before;
  if (++requests_ == 3) looks_ahead_ = has_trained && before == passes_at_start_;
  return can_train_now() && (requests_ == 1 || has_trained);
}

void Loop::record(const LoadedBatch& loaded, bool is_for_training) {
  const BatchInfo& info = loaded.info;
  *position_ = {.is_last = info.is_last,
                .is_joined = is_joined_,
                .share = loaded.share,
                .is_in_step = is_for_training && !looks_ahead_,
                .filled_size = loaded.filled_size,
                .batch = info};
  position_->transport = &loader_->process_group.transport();
  if (can_train_now()) position_->passes_before = passes_;
  if (loader_->options.shard) position_->shared_epoch = place_.epoch;
  place_.examples += loader_->examples_in(1);
  loader_->reached = place_;
  loader_->handed_out.examples += info.examples;
  loader_->handed_out.real_examples += info.real_examples;
}

void Loop::abandon() {
  is_abandoned_ = iterator_ != nullptr;
  own_noise_.reset();
  position_.reset();
  iterator_.reset();
}

std::shared_ptr<void> next_batch(Loop& loop) { return loop.next(); }

}  // namespace muster::detail

#include "runtime/data/loop.h"

#include "core/trace.h"
#include "settings/fail.h"

namespace muster::detail {

Loop::Loop(std::shared_ptr<Loader> loader, const LoaderState& start, bool is_joined)
    : loader_(std::move(loader)),
      place_(start),
      feed_(make_feed(*loader_, loader_->plan(is_joined), start)) {
  if (is_joined) feed_ = join_feed(*loader_, std::move(feed_));
}

Erased Loop::next() {
  if (is_abandoned_) {
    fail(
        "a loop over a data loader cannot go on after a newer one has started over the same "
        "loader; prepare a second loader for the inner loop");
  }
  if (!feed_) return nullptr;
  const core::Traced traced(core::Activity::kData, "next batch");
  // Both are put back only if the loop goes on.
  std::shared_ptr<LoopPosition> position = std::move(position_);
  std::unique_ptr<Feed> feed = std::move(feed_);
  const Delivery delivery = feed->next();
  if (!delivery.batch) {
    loader_->move_to(loader_->next);
    return nullptr;
  }
  const c10::Device device = loader_->communicator.device();
  loader_->source->for_each_tensor(delivery.batch, [&](at::Tensor& tensor) {
    const bool need_not_wait = loader_->options.pin_memory && !device.is_cpu();
    tensor = tensor.to(device, tensor.scalar_type(), need_not_wait);
  });
  position_ = position ? std::move(position) : start_loop();
  feed_ = std::move(feed);
  record(delivery);
  return delivery.batch;
}

void Loop::record(const Delivery& delivery) {
  const BatchInfo& info = delivery.info;
  *position_ = {.is_last = info.is_last, .batch = info};
  if (delivery.all_examples) position_->share = {info.real_examples, *delivery.all_examples};
  if (loader_->options.shard) position_->shared_epoch = place_.epoch;
  place_.examples += loader_->examples_in(1);
  loader_->reached = place_;
  loader_->handed_out.examples += info.examples;
  loader_->handed_out.real_examples += info.real_examples;
}

void Loop::abandon() {
  is_abandoned_ = feed_ != nullptr;
  position_.reset();
  feed_.reset();
}

std::shared_ptr<void> next_batch(Loop& loop) { return loop.next(); }

}  // namespace muster::detail

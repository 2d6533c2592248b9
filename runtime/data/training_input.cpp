#include "runtime/data/training_input.h"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <bit>

#include "runtime/data/loop_position.h"
#include "runtime/data/stock_loaders.h"
#include "runtime/ranks/prepared_parameters.h"
#include "runtime/ranks/random_streams.h"

namespace muster::detail {

void TrainingInput::add_model(const std::vector<at::Tensor>& parameters) {
  if (process_group_.size() == 1) return;
  listings_.push_back(list_as_prepared(parameters));
  random_streams::join(process_group_);
  stock_loaders::watch();
  steps_ = 0;
}

std::shared_ptr<void> TrainingInput::listing_of(const std::vector<at::Tensor>& parameters) const {
  return process_group_.size() == 1 ? nullptr : list_as_prepared(parameters);
}

void TrainingInput::clear() {
  if (!std::exchange(listings_, {}).empty()) random_streams::join(process_group_);
}

// Outside a joined loop, a short batch is as large a part of its window as it is in one process.
std::optional<double> TrainingInput::start_batch(std::optional<double> weight) {
  random_streams::part(process_group_);
  const auto loop = training_loop(process_group_);
  is_weighed_ = weight || (loop && loop->is_joined);
  const auto share = is_weighed_ ? training_share(process_group_) : std::nullopt;
  if (share && (!weight || share->own_examples == 0)) {
    return static_cast<double>(share->own_examples);
  }
  return weight;
}

double TrainingInput::start_backward(bool is_in_accumulate, std::optional<double> weight) const {
  if (process_group_.size() == 1) return 1;
  const auto share =
      is_in_accumulate && is_weighed_ ? std::nullopt : training_share(process_group_);
  random_streams::part(process_group_);
  stock_loaders::note_backward();
  count_backward_pass();
  if (weight && !(is_in_accumulate && is_weighed_)) {
    const double own = share && share->own_examples == 0 ? 0 : *weight;
    const at::Tensor mean = at::scalar_tensor(own, at::kDouble);
    process_group_.run(
        core::all_reduce("weighing the replicas' batches", mean, Reduction::kMean).between_hosts());
    return own > 0 ? own / mean.item<double>() : 0;
  }
  if (!share) return 1;
  return static_cast<double>(share->own_examples) * process_group_.size() /
         static_cast<double>(std::max<std::size_t>(share->all_examples, 1));
}

// Ever more seldom, so that it costs a long run nothing.
void TrainingInput::note_step() {
  ++steps_;
  if (process_group_.size() > 1 && steps_ > 1 && std::has_single_bit(steps_)) {
    stock_loaders::require_own_rows(process_group_);
  }
}

}  // namespace muster::detail

#include <muster/optimizer.h>

#include "runtime/optim/groups.h"
#include "runtime/optim/step.h"

namespace muster {

Optimizer::Optimizer(torch::optim::Optimizer& optimizer, std::shared_ptr<detail::Training> training)
    : training_(std::move(training)), record_(training_->registry().prepare(optimizer)) {
  detail::adopt_parameters(*training_, *record_);
  training_->join_window(*record_);
}

at::Tensor Optimizer::step(const torch::optim::Optimizer::LossClosure& closure) {
  const auto update = [&](const auto& given) { return unwrap().step(given); };
  return detail::step_optimizer(*training_, *record_, update, closure);
}

void Optimizer::zero_grad(bool set_to_none) {
  detail::zero_gradients(*training_, *record_, set_to_none);
}

std::uint64_t Optimizer::steps() const { return record_->steps; }
bool Optimizer::step_was_skipped() const { return record_->was_skipped; }
torch::optim::Optimizer& Optimizer::unwrap() const { return record_->optimizer; }

}  // namespace muster

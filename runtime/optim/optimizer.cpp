#include <muster/optimizer.h>

#include "runtime/optim/groups.h"
#include "runtime/optim/optimizer_fields.h"
#include "runtime/optim/owners.h"
#include "runtime/optim/step.h"

namespace muster {

Optimizer::Optimizer(torch::optim::Optimizer& optimizer, std::shared_ptr<detail::Training> training)
    : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), nullptr),
      training_(std::move(training)),
      record_(training_->registry().prepare(detail::unwrapped(optimizer))) {
  detail::adopt_parameters(*training_, *record_);
  training_->join_window(*record_);
  detail::note_owner(training_, record_);
}

// NOLINTNEXTLINE(bugprone-copy-constructor-init): the base has nothing to copy.
Optimizer::Optimizer(const Optimizer& other)
    : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), nullptr),
      training_(other.training_),
      record_(other.record_) {}

Optimizer& Optimizer::operator=(const Optimizer& other) {
  if (this == &other) return *this;
  training_ = other.training_;
  record_ = other.record_;
  return *this;
}

at::Tensor Optimizer::step(LossClosure closure) {
  const auto update = [&](const auto& given) { return unwrap().step(given); };
  return detail::step_optimizer(*training_, *record_, update, closure);
}

void Optimizer::save(torch::serialize::OutputArchive& archive) const { archive << unwrap(); }
void Optimizer::load(torch::serialize::InputArchive& archive) { archive >> unwrap(); }

std::uint64_t Optimizer::steps() const { return record_->steps; }
bool Optimizer::step_was_skipped() const { return record_->was_skipped; }
torch::optim::Optimizer& Optimizer::unwrap() const { return record_->optimizer; }

}  // namespace muster

// LibTorch's accessors are not virtual, so they are made to look through a prepared optimizer.
// See Note [Interposing LibTorch].
namespace torch::optim {

using muster::detail::unwrapped;
using StateMap = ska::flat_hash_map<void*, std::unique_ptr<OptimizerParamState>>;

std::vector<OptimizerParamGroup>& Optimizer::param_groups() noexcept {
  return unwrapped(*this).param_groups_;
}
const std::vector<OptimizerParamGroup>& Optimizer::param_groups() const noexcept {
  return unwrapped(*this).param_groups_;
}
StateMap& Optimizer::state() noexcept { return unwrapped(*this).state_; }
const StateMap& Optimizer::state() const noexcept { return unwrapped(*this).state_; }
OptimizerOptions& Optimizer::defaults() noexcept { return *unwrapped(*this).defaults_; }
const OptimizerOptions& Optimizer::defaults() const noexcept { return *unwrapped(*this).defaults_; }

std::vector<Tensor>& Optimizer::parameters() noexcept { return param_groups().front().params(); }
const std::vector<Tensor>& Optimizer::parameters() const noexcept {
  return param_groups().front().params();
}
void Optimizer::add_parameters(const std::vector<Tensor>& parameters) {
  std::vector<Tensor>& first = param_groups().front().params();
  first.insert(first.end(), parameters.begin(), parameters.end());
}
std::size_t Optimizer::size() const noexcept {
  std::size_t count = 0;
  for (const OptimizerParamGroup& group : param_groups()) count += group.params().size();
  return count;
}

}  // namespace torch::optim

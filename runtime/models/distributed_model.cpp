#include "runtime/models/distributed_model.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "core/layout/sliced_tensor.h"
#include "core/tensor/operator_call.h"
#include "core/tensor/storage.h"
#include "core/torch/autocast.h"

namespace muster::detail {
namespace {

std::vector<at::Tensor> tensors_in(const std::vector<Replicated>& named) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(named.size());
  for (const Replicated& entry : named) tensors.push_back(entry.tensor);
  return tensors;
}

/// The ranks meet in the same way whatever mode the program is in.
class MeetingScope {
 public:
  explicit MeetingScope(c10::Device device) : full_precision_(device.type(), std::nullopt) {}

 private:
  c10::InferenceMode ordinary_tensors_{false};
  c10::NoGradGuard no_grad_;
  core::NoInterception own_operators_;
  core::AutocastScope full_precision_;
};

}  // namespace

DistributedModel::DistributedModel(const core::DataParallelGroups& groups,
                                   std::shared_ptr<core::Strategy> strategy,
                                   const std::vector<Replicated>& parameters, bool is_fsdp,
                                   std::unique_ptr<SharedBuffers> buffers)
    : process_group_(*groups.all),
      strategy_(std::move(strategy)),
      parameters_(tensors_in(parameters)),
      trained_(parameters),
      replicas_(*groups.replicate),
      buffers_(std::move(buffers)),
      hooks_(parameters_, *this) {
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    if (const core::Shard* shard = strategy_->shard_of(i)) trained_[i].tensor = shard->local;
  }
  if (replicas_.size() > 1) check_.emplace(groups, trained_, is_fsdp);
}

const core::Shard* DistributedModel::shard_of(std::size_t parameter) const {
  const core::Shard* shard = strategy_->shard_of(parameter);
  return staged_.empty() ? shard : &staged_[parameter];
}

void DistributedModel::place_on_stages(const std::vector<core::Layout>& layouts, int tied_stages) {
  tied_stages_ = tied_stages;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const core::Shard* shard = strategy_->shard_of(i);
    staged_.push_back(
        {layouts[i], trained_[i].tensor,
         shard != nullptr ? shard->holders : &process_group_.subgroup({process_group_.rank()})});
  }
}

// The strategy takes the mean over its ranks, where the stages' gradients and the terms of a
// sequence are to add up.
void DistributedModel::gradient_arrived(std::size_t parameter, const core::NewGradient& gradient) {
  core::NewGradient own{gradient.values, gradient.factor * tied_stages_, gradient.is_unshared};
  if (const auto sum = own.values.defined() ? core::SlicedStorage::of(own.values) : nullptr;
      sum && sum->axis == core::SliceAxis::kContext &&
      sum->role == core::SlicedStorage::Role::kPartialSum && !sync_.replicas_stay_apart) {
    own = {core::term_of(own.values), own.factor * sum->group().size()};
  }
  strategy_->gradient_arrived(parameter, own);
}

void DistributedModel::set_sync(core::Sync sync) {
  sync_ = sync;
  strategy_->set_sync(sync);
}

void DistributedModel::meet(const Agenda& agenda, const std::function<void()>& carrier) {
  const MeetingScope scope(process_group_.device());
  const bool checks_parameters = check_ && agenda.checks_parameters;
  const bool checks_buffers = buffers_ && agenda.checks_buffers;
  core::Rider& rider = strategy_->rider();
  rider.start();
  strategy_->report_writes();
  if (checks_parameters) check_->report(rider);
  if (checks_buffers) buffers_->report(rider, agenda.buffers_are_due);
  if (agenda.checks_parameters) rider.add_number(core::fingerprint_of(agenda.options));

  if (carrier) carrier();
  rider.arrive(process_group_, agenda.tag);

  strategy_->settle_writes(agenda.replicas_are_apart || sync_.replicas_stay_apart);
  if (checks_parameters && check_->settle(rider, agenda.is_before_save)) {
    for (const Replicated& shard : trained_) core::mark_changed(shard.tensor);
    strategy_->settle_weights();
  }
  if (checks_buffers) buffers_->settle(rider);
  if (agenda.checks_parameters && rider.next_differs()) {
    require_same_options(process_group_, agenda.options);
  }
}

void DistributedModel::end_turn() {
  const MeetingScope scope(process_group_.device());
  if (check_) check_->rotate();
  has_had_turn_ = true;
}

void DistributedModel::backward_finished() {
  if (!strategy_->shares()) {
    strategy_->backward_finished();
    return;
  }
  const bool are_together = !sync_.replicas_stay_apart;
  meet({.tag = sync_.tag_of_ending(),
        .checks_parameters = are_together,
        .checks_buffers = are_together,
        .buffers_are_due = true},
       [&] { strategy_->backward_finished(); });
  if (are_together) end_turn();
}

void DistributedModel::share_assigned(const std::vector<std::string>& options) {
  if (!strategy_->shares()) return;
  const bool are_together = !sync_.replicas_stay_apart;
  meet({.tag = "looking for changed gradients",
        .checks_parameters = are_together,
        .checks_buffers = are_together,
        .buffers_are_due = !has_had_turn_,
        .options = options},
       [&] { strategy_->share_assigned(); });
  if (are_together && !has_had_turn_) end_turn();
}

void DistributedModel::before_save(const Optimizers& optimizers) {
  const bool are_together = !sync_.replicas_stay_apart;
  meet({.tag = "comparing the replicas before a save",
        .checks_parameters = are_together,
        .is_before_save = true,
        .checks_buffers = are_together,
        .buffers_are_due = true,
        .options = describe_options(optimizers)});
  if (!are_together || !check_) return;
  const MeetingScope scope(process_group_.device());
  require_same_state(process_group_, replicas_, optimizers, trained_);
}

void DistributedModel::settle_writes() { meet({.tag = "looking for changed parameters"}); }

void DistributedModel::average_replicas() {
  meet({.tag = "averaging the replicas",
        .replicas_are_apart = true,
        .checks_buffers = true,
        .buffers_are_due = true});
  strategy_->average_replicas();
}

void DistributedModel::accept_gradients() {
  if (!sync_.replicas_stay_apart) strategy_->accept_gradients();
}

void DistributedModel::accept_step(const std::unordered_set<const void*>& storages) {
  has_had_turn_ = false;
  if (check_ && !sync_.replicas_stay_apart) check_->accept(storages);
}

}  // namespace muster::detail

#include "runtime/optim/registry.h"

#include <algorithm>

#include "base/fail.h"
#include "runtime/optim/owners.h"
#include "runtime/ranks/those_alive.h"

namespace muster::detail {
namespace {

const void* address_of(const SchedulerRecord& record) {
  if (record.plateau != nullptr) return record.plateau;
  return record.scheduler;
}

bool is_not_seen_stepping(const std::shared_ptr<OptimizerRecord>& record) {
  return record->is_custom && record->step_calls == 0;
}

}  // namespace

std::shared_ptr<OptimizerRecord> Registry::find(const torch::optim::Optimizer* optimizer) const {
  for (const auto& record : all_optimizers()) {
    if (&record->optimizer == optimizer) return record;
  }
  return nullptr;
}

std::shared_ptr<SchedulerRecord> Registry::find(const SchedulerRecord& scheduler) const {
  for (const auto& record : schedulers()) {
    if (address_of(*record) == address_of(scheduler)) return record;
  }
  return nullptr;
}

std::shared_ptr<OptimizerRecord> Registry::prepare(torch::optim::Optimizer& optimizer) {
  std::erase_if(optimizers_, [](const auto& record) { return record.expired(); });
  if (auto known = find(&optimizer)) {
    if (known->is_prepared) return known;
    for (const at::Tensor& tensor : known->trained) {
      with_unsaved_state_.erase(tensor.unsafeGetTensorImpl());
    }
    std::erase(called_optimizers_, known);
  }
  auto record = std::make_shared<OptimizerRecord>(optimizer);
  optimizers_.push_back(record);
  return record;
}

std::shared_ptr<SchedulerRecord> Registry::prepare(const SchedulerRecord& scheduler) {
  std::erase_if(schedulers_, [](const auto& record) { return record.expired(); });
  if (auto known = find(scheduler)) return known;
  // It may follow one for a warm-up. Those that are still in use come back with their next call.
  called_schedulers_.clear();
  auto record = std::make_shared<SchedulerRecord>(scheduler);
  schedulers_.push_back(record);
  return record;
}

std::shared_ptr<OptimizerRecord> Registry::for_call(torch::optim::Optimizer& optimizer) {
  if (auto known = find(&optimizer)) return known;
  return called_optimizers_.emplace_back(
      std::make_shared<OptimizerRecord>(optimizer, /*is_prepared=*/false));
}

std::shared_ptr<SchedulerRecord> Registry::for_call(const SchedulerRecord& scheduler,
                                                    const torch::optim::Optimizer& optimizer) {
  if (auto known = find(scheduler)) return known;
  CalledScheduler& called = called_schedulers_[address_of(scheduler)];
  if (!called.record) called.record = std::make_shared<SchedulerRecord>(scheduler);
  called.optimizer = &optimizer;
  return called.record;
}

std::vector<std::shared_ptr<OptimizerRecord>> Registry::optimizers() const {
  return those_alive(optimizers_);
}

std::vector<std::shared_ptr<SchedulerRecord>> Registry::schedulers() const {
  return those_alive(schedulers_);
}

std::vector<std::shared_ptr<OptimizerRecord>> Registry::all_optimizers() const {
  std::vector<std::shared_ptr<OptimizerRecord>> all = optimizers();
  all.insert(all.end(), called_optimizers_.begin(), called_optimizers_.end());
  return all;
}

std::uint64_t Registry::steps() const {
  std::uint64_t most = 0;
  for (const auto& record : optimizers()) most = std::max(most, record->steps);
  return most;
}

bool Registry::sees_all_steps() const {
  const auto all = all_optimizers();
  return !all.empty() && std::ranges::none_of(all, is_not_seen_stepping);
}

std::vector<at::Tensor> Registry::not_seen_stepping() const {
  std::vector<at::Tensor> tensors;
  for (const auto& record : all_optimizers()) {
    if (is_not_seen_stepping(record)) {
      std::ranges::copy(record->trained, std::back_inserter(tensors));
    }
  }
  return tensors;
}

void Registry::note_step(const OptimizerRecord& record) {
  const bool is_unsaved = !record.is_prepared && !record.optimizer.state().empty();
  for (const at::Tensor& tensor : record.trained) {
    if (is_unsaved) {
      with_unsaved_state_.insert(tensor.unsafeGetTensorImpl());
    } else {
      with_unsaved_state_.erase(tensor.unsafeGetTensorImpl());
    }
  }
}

void Registry::require_all_prepared(const std::vector<at::Tensor>& with_passes) const {
  const bool lacks_optimizer =
      std::ranges::any_of(with_passes, has_unmet_optimizer) || !with_unsaved_state_.empty() ||
      std::ranges::any_of(called_optimizers_, [](const auto& record) { return record->is_custom; });
  const bool lacks_scheduler = std::ranges::any_of(
      called_schedulers_, [&](const auto& item) { return find(item.second.optimizer) != nullptr; });
  if (!lacks_optimizer && !lacks_scheduler) return;
  fail(
      "save_state() would leave out {} that is in use but not prepared, so a resumed run would "
      "start it afresh; pass it to Accelerator::prepare, and keep the result",
      lacks_optimizer ? "an optimizer" : "a scheduler");
}

}  // namespace muster::detail

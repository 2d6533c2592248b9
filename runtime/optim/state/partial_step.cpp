#include "runtime/optim/state/partial_step.h"

#include <c10/util/ScopeExit.h>

#include "runtime/optim/fused_step.h"
#include "runtime/optim/optimizer_fields.h"

namespace muster::detail {
namespace {

namespace optim = torch::optim;

std::string_view kind_of(optim::Optimizer& optimizer) {
  return visit_options(optimizer.defaults(), [](const char* /*name*/, const auto& /*field*/) {});
}

void step_alone(optim::Optimizer& optimizer, std::size_t group, const at::Tensor& tensor,
                bool may_fuse) {
  std::vector<optim::OptimizerParamGroup> groups;
  groups.emplace_back(std::vector{tensor}, optimizer.param_groups()[group].options().clone());
  groups.swap(optimizer.param_groups());
  const auto restore = c10::make_scope_exit([&] { groups.swap(optimizer.param_groups()); });
  if (!may_fuse || !try_fused_step(optimizer)) optimizer.step();
}

void step_in_pieces(StateStore& store, optim::Optimizer& optimizer, std::size_t group,
                    const at::Tensor& stepped, const StateStore::Draws& draws, bool may_fuse) {
  void* const key = stepped.unsafeGetTensorImpl();
  const bool has_state = optimizer.state().count(key) > 0;
  std::unique_ptr<optim::OptimizerParamState> fresh = make_state(kind_of(optimizer));
  const StateFields whole = fields_of(has_state ? *optimizer.state().at(key) : *fresh).value();
  const std::int64_t steps_before = whole.step != nullptr ? *whole.step : 0;
  std::vector<at::Tensor*> fields;
  fields.reserve(whole.tensors.size());
  for (const auto& [name, tensor] : whole.tensors) fields.push_back(tensor);

  const at::Tensor weights = stepped.detach().contiguous();
  const at::Tensor gradient = stepped.grad().to_dense().contiguous();
  bool makes_state = false;
  store.update(stepped, fields, draws, [&](core::Range range, std::vector<at::Tensor>& pieces) {
    const at::Tensor piece = weights.view(-1).narrow(0, range.first, range.count).variable_data();
    piece.mutable_grad() = gradient.view(-1).narrow(0, range.first, range.count);
    void* const own_key = piece.unsafeGetTensorImpl();
    const auto forget = c10::make_scope_exit([&] { optimizer.state().erase(own_key); });
    if (has_state) {
      const StateFields own =
          fields_of(*(optimizer.state()[own_key] = make_state(kind_of(optimizer)))).value();
      if (own.step != nullptr) *own.step = steps_before;
      for (std::size_t i = 0; i < pieces.size(); ++i) *own.tensors[i].second = pieces[i];
    }
    step_alone(optimizer, group, piece, may_fuse);
    const auto found = optimizer.state().find(own_key);
    if (found == optimizer.state().end()) return;
    makes_state = true;
    const StateFields own = fields_of(*found->second).value();
    if (own.step != nullptr) *whole.step = *own.step;
    for (std::size_t i = 0; i < pieces.size(); ++i) pieces[i] = *own.tensors[i].second;
  });
  if (!stepped.is_contiguous()) stepped.detach().copy_(weights);
  if (makes_state && !has_state) optimizer.state()[key] = std::move(fresh);
}

}  // namespace

bool can_step_in_parts(const optim::Optimizer& optimizer) {
  return is_stock(typeid(optimizer)) && typeid(optimizer) != typeid(Muon);
}

StateStore::Draws draws_for(const PreparedModels& models, const OptimizerRecord& record,
                            const at::Tensor& stepped, std::size_t index) {
  const core::Shard* shard = models.shard_of(models.parameter_of(stepped));
  return {record.steps, index, shard != nullptr ? shard->span().first : 0};
}

std::size_t disk_bytes_of(const StateStore& store, optim::Optimizer& optimizer) {
  std::size_t bytes = 0;
  for (optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const int tensors = state_tensors_for(group.options());
    for (const at::Tensor& stepped : group.params()) {
      if (stepped.requires_grad()) bytes += tensors * store.disk_bytes_for(stepped);
    }
  }
  return bytes;
}

void step_tensor(const PreparedModels& models, StateStore& store, const OptimizerRecord& record,
                 GroupPlace place) {
  const c10::NoGradGuard no_grad;
  const at::Tensor& stepped = record.trained[place.index];
  const bool may_fuse = models.settings().fused_optimizer;
  if (store.is_plain()) {
    step_alone(record.optimizer, place.group, stepped, may_fuse);
  } else {
    step_in_pieces(store, record.optimizer, place.group, stepped,
                   draws_for(models, record, stepped, place.index), may_fuse);
  }
}

void step_each_tensor(const PreparedModels& models, StateStore& store,
                      const OptimizerRecord& record) {
  for (const GroupPlace place : places_in(record.optimizer)) {
    if (record.trained[place.index].grad().defined()) step_tensor(models, store, record, place);
  }
}

std::vector<GroupPlace> places_in(const optim::Optimizer& optimizer) {
  std::vector<GroupPlace> places;
  for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    for (std::size_t i = 0; i < optimizer.param_groups()[group].params().size(); ++i) {
      places.push_back({group, places.size()});
    }
  }
  return places;
}

}  // namespace muster::detail

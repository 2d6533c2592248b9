// The program's own optimizers and schedulers do what their prepared handles do.
// See Note [Interposing LibTorch].

#include <torch/optim.h>
#include <torch/serialize/archive.h>

#include "core/layout/sliced_storage.h"
#include "core/tensor/storage.h"
#include "core/text.h"
#include "core/torch/interposed.h"
#include "runtime/optim/archive_scope.h"
#include "runtime/optim/groups.h"
#include "runtime/optim/optimizer_fields.h"
#include "runtime/optim/own_call.h"
#include "runtime/optim/owners.h"
#include "runtime/optim/step.h"
#include "runtime/optim/stock_calls.h"

namespace muster::detail {
namespace {

using StockOptimizer = torch::optim::Optimizer;

/// Null if the call is to go straight to LibTorch.
std::shared_ptr<Training> training_of(const StockOptimizer& optimizer) {
  return OwnCall::is_active() ? nullptr : owner_of(optimizer);
}

std::shared_ptr<OptimizerRecord> record_of(Training& training, StockOptimizer& optimizer) {
  auto record = training.registry().for_call(unwrapped(optimizer));
  if (record->trained.empty()) {
    adopt_parameters(training, *record);
    training.join_window(*record);
  }
  return record;
}

/// Returns whether it has done so.
bool zero_module(const torch::nn::Module& module, bool set_to_none) {
  if (OwnCall::is_active()) return false;
  const std::vector<at::Tensor> parameters = module.parameters();
  for (const at::Tensor& parameter : parameters) {
    if (const std::shared_ptr<Training> training = owner_of(parameter)) {
      return zero_through_optimizers(*training, parameters, set_to_none);
    }
  }
  return false;
}

/// LibTorch would find out only when it has cut the file short.
void require_values(const std::string& key, const at::Tensor& tensor) {
  if (!tensor.defined() || (!core::provider_of(tensor) && !core::SlicedStorage::of(tensor))) return;
  try {
    std::ignore = tensor.storage().data();
  } catch (const c10::Error& error) {
    fail(
        "torch::save() cannot write '{}', and has written nothing; use Accelerator::save_archive "
        "or save_model. {}",
        key, core::plain_message(error));
  }
}

}  // namespace

at::Tensor stock_step(StockOptimizer& optimizer, const Update& update,
                      const StockOptimizer::LossClosure& closure) {
  const std::shared_ptr<Training> training = training_of(optimizer);
  if (!training) return update(closure);
  return step_optimizer(*training, *record_of(*training, optimizer), update, closure);
}

void refuse_to_save_shards(const StockOptimizer& optimizer) {
  const std::shared_ptr<Training> training = training_of(optimizer);
  if (!training || !holds_shards(training->models(), optimizer)) return;
  fail(
      "under FSDP or tensor parallelism each rank's optimizer has only a part of the state, so "
      "torch::save() cannot write it, and has written nothing; use Accelerator::save_archive "
      "or save_state");
}

void stock_load(StockOptimizer& optimizer, const std::function<void()>& load) {
  const std::shared_ptr<Training> training = training_of(optimizer);
  const bool is_sharded = training && holds_shards(training->models(), optimizer);
  if (is_sharded && !is_stock(typeid(optimizer))) {
    fail(
        "under FSDP this optimizer's state cannot be sharded from a torch::save() file; resume "
        "with Accelerator::load_state");
  }
  {
    const OwnCall own_call;
    load();
  }
  // It is on the device that it was saved from, too.
  if (training && is_stock(typeid(optimizer))) shard_loaded_state(training->models(), optimizer);
}

}  // namespace muster::detail

// NOLINTBEGIN(bugprone-macro-parentheses): `Type` is a type.
// `Mangled` is the class's name with its length in front.
#define MUSTER_INTERPOSE_OPTIMIZER(Type, Mangled)                                                  \
  at::Tensor torch::optim::Type::step(LossClosure closure) {                                       \
    static auto* const own = muster::core::original<at::Tensor(Type*, LossClosure)>(               \
        "_ZN5torch5optim" Mangled "4stepESt8functionIFN2at6TensorEvEE");                           \
    return muster::detail::stock_step(                                                             \
        *this, [this](const LossClosure& given) { return own(this, given); }, closure);            \
  }                                                                                                \
  void torch::optim::Type::save(serialize::OutputArchive& archive) const {                         \
    static auto* const own = muster::core::original<void(const Type*, serialize::OutputArchive&)>( \
        "_ZNK5torch5optim" Mangled "4saveERNS_9serialize13OutputArchiveE");                        \
    muster::detail::refuse_to_save_shards(*this);                                                  \
    own(this, archive);                                                                            \
  }                                                                                                \
  void torch::optim::Type::load(serialize::InputArchive& archive) {                                \
    static auto* const own = muster::core::original<void(Type*, serialize::InputArchive&)>(        \
        "_ZN5torch5optim" Mangled "4loadERNS_9serialize12InputArchiveE");                          \
    muster::detail::stock_load(*this, [&] { own(this, archive); });                                \
  }

// NOLINTEND(bugprone-macro-parentheses)

MUSTER_INTERPOSE_OPTIMIZER(SGD, "3SGD")
MUSTER_INTERPOSE_OPTIMIZER(Adam, "4Adam")
MUSTER_INTERPOSE_OPTIMIZER(AdamW, "5AdamW")
MUSTER_INTERPOSE_OPTIMIZER(Adagrad, "7Adagrad")
MUSTER_INTERPOSE_OPTIMIZER(RMSprop, "7RMSprop")
MUSTER_INTERPOSE_OPTIMIZER(LBFGS, "5LBFGS")
#undef MUSTER_INTERPOSE_OPTIMIZER

// For optimizers whose `save` and `load` are the program's own.
torch::serialize::OutputArchive& torch::optim::operator<<(serialize::OutputArchive& archive,
                                                          const Optimizer& optimizer) {
  muster::detail::refuse_to_save_shards(optimizer);
  optimizer.save(archive);
  return archive;
}

torch::serialize::InputArchive& torch::optim::operator>>(serialize::InputArchive& archive,
                                                         Optimizer& optimizer) {
  Optimizer& own = muster::detail::unwrapped(optimizer);
  muster::detail::stock_load(own, [&] { own.load(archive); });
  return archive;
}

void torch::optim::Optimizer::add_param_group(const OptimizerParamGroup& param_group) {
  static auto* const own = muster::core::original<void(Optimizer*, const OptimizerParamGroup&)>(
      "_ZN5torch5optim9Optimizer15add_param_groupERKNS0_19OptimizerParamGroupE");
  own(&muster::detail::unwrapped(*this), param_group);
  muster::detail::note_listed(param_group.params());
}

void torch::optim::Optimizer::zero_grad(bool set_to_none) {
  static auto* const own =
      muster::core::original<void(Optimizer*, bool)>("_ZN5torch5optim9Optimizer9zero_gradEb");
  if (const auto* prepared = muster::detail::exactly<muster::Optimizer>(*this)) {
    muster::detail::zero_gradients(*prepared->training_, *prepared->record_, set_to_none);
  } else if (const auto training = muster::detail::training_of(*this)) {
    muster::detail::zero_gradients(*training, *muster::detail::record_of(*training, *this),
                                   set_to_none);
  } else {
    own(this, set_to_none);
  }
}

void torch::nn::Module::zero_grad(bool set_to_none) {
  static auto* const own =
      muster::core::original<void(Module*, bool)>("_ZN5torch2nn6Module9zero_gradEb");
  if (muster::detail::zero_module(*this, set_to_none)) return;
  const muster::detail::OwnCall for_children;
  own(this, set_to_none);
}

void torch::optim::LRScheduler::step() {
  static auto* const own =
      muster::core::original<void(LRScheduler*)>("_ZN5torch5optim11LRScheduler4stepEv");
  if (const auto training = muster::detail::training_of(optimizer_)) {
    const auto stepped = muster::detail::record_of(*training, optimizer_);
    const auto record = training->registry().for_call({.scheduler = this}, stepped->optimizer);
    if (!muster::detail::takes_its_turn(*training, *record, *stepped)) return;
  }
  const muster::detail::OwnCall own_call;
  own(this);
}

void torch::optim::ReduceLROnPlateauScheduler::step(float metric) {
  static auto* const own = muster::core::original<void(ReduceLROnPlateauScheduler*, float)>(
      "_ZN5torch5optim26ReduceLROnPlateauScheduler4stepEf");
  if (const auto training = muster::detail::training_of(optimizer)) {
    training->registry().for_call({.plateau = this}, muster::detail::unwrapped(optimizer));
    metric = muster::detail::shared_metric(training->models().process_group(), metric);
  }
  own(this, metric);
}

void torch::serialize::OutputArchive::write(const std::string& key, const at::Tensor& tensor,
                                            bool is_buffer) {
  static auto* const own =
      muster::core::original<void(OutputArchive*, const std::string&, const at::Tensor&, bool)>(
          "_ZN5torch9serialize13OutputArchive5writeERKNSt7__cxx1112basic_stringIcSt11char_"
          "traitsIcESaIcEEERKN2at6TensorEb");
  const at::Tensor written = muster::detail::ArchiveScope::values_of(tensor);
  muster::detail::require_values(key, written);
  own(this, key, written, is_buffer);
}

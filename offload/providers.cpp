#include "offload/providers.h"

#include <string_view>

#include "base/fail.h"
#include "core/tensor/operator_call.h"

namespace muster::offload {
namespace {

/// `Module::to` ends in `set_data`, and this question is all that the dispatcher sees of that.
void refuse_moving(const core::OperatorCall& call, const core::Provider& provider) {
  if (call.name() != "aten::_has_compatible_shallow_copy_type" ||
      core::provider_of(call.arguments().front().toTensor()).get() != &provider) {
    return;
  }
  fail(
      "to() and set_data() cannot be used on a model with offloaded weights. Choose its devices in "
      "the device map and its type with compute_dtype, or build and dispatch it again");
}

std::size_t hash_of(const at::Tensor& on_host) {
  return std::hash<std::string_view>{}(
      {static_cast<const char*>(on_host.const_data_ptr()), on_host.nbytes()});
}

}  // namespace

void Resident::bind(const c10::Storage& storage, bool may_move) {
  c10::DataPtr memory = core::take_memory(storage);
  void* address = memory.get();
  core::bind_provider(storage, std::make_shared<Resident>(std::move(memory), may_move));
  core::lend(storage, address);
}

bool Resident::take_over(core::OperatorCall& call) {
  if (!may_move_) refuse_moving(call, *this);
  return false;
}

void Offloaded::bind(const c10::Storage& storage, const std::string& name,
                     std::shared_ptr<Fetcher> fetcher, std::size_t weight) {
  const auto provider = std::make_shared<Offloaded>(name, std::move(fetcher), weight);
  core::bind_provider(storage, provider);
  core::hollow_out(storage, provider->explanation_);
}

Offloaded::Offloaded(const std::string& name, std::shared_ptr<Fetcher> fetcher, std::size_t weight)
    : name_(name),
      explanation_(fmt::format(
          "'{}' is offloaded, and has memory only while an operator uses it. For data_ptr(), "
          "accessor() or saving, keep the result of muster::hold_weights(module) meanwhile.",
          name)),
      fetcher_(std::move(fetcher)),
      weight_(weight) {}

bool Offloaded::take_over(core::OperatorCall& call) {
  refuse_moving(call, *this);
  if (call.needs() != core::OperatorCall::Needs::kValues) return false;
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (!is_written || core::provider_of(tensor).get() != this) return;
    if (call.op().hasTag(at::Tag::inplace_view)) {
      fail("{} would replace the memory of '{}', which is offloaded; keep it on a device",
           call.name(), name_);
    }
    if (const std::scoped_lock lock(mutex_); held_.defined()) return;
    fail(
        "{} would change '{}', which is offloaded. If the model is not meant to train, call "
        "eval(). Otherwise keep this tensor on a device, or change it under muster::hold_weights",
        call.name(), name_);
  });
  fetcher_->announce(weight_);
  return false;
}

void Offloaded::acquire(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  if (users_ == 0) {
    core::lend(tensor.storage(), fetcher_->acquire(weight_));
    storage_ = tensor.storage();
    is_fetched_ = true;
  }
  ++users_;
}

void Offloaded::after_run() {
  if (const std::scoped_lock lock(mutex_); is_fetched_) fetcher_->verify(weight_);
}

void Offloaded::hold(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  if (!held_.defined()) {
    const at::Tensor copy = fetcher_->copy_of(weight_);
    held_hash_ = hash_of(copy.cpu());
    held_ = copy;
    storage_ = tensor.storage();
    core::lend(storage_, held_.mutable_data_ptr());
  }
  ++users_;
}

void Offloaded::release(bool /*was_written*/) {
  const std::scoped_lock lock(mutex_);
  if (--users_ > 0) return;
  core::hollow_out(std::exchange(storage_, {}), explanation_);
  if (std::exchange(is_fetched_, false)) fetcher_->release(weight_);
  if (held_.defined()) keep_changes();
}

void Offloaded::keep_changes() {
  at::Tensor values = std::exchange(held_, {});
  try {
    values = values.cpu();
  } catch (const c10::Error&) {
    fetcher_->replace(weight_, Source(values));  // The host is full, and a scope's end cannot fail.
    return;
  }
  if (hash_of(values) != held_hash_) fetcher_->replace(weight_, Source(values));
}

}  // namespace muster::offload

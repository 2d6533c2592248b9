#include <c10/core/GradMode.h>
#include <muster/activation_checkpoint.h>

#include <algorithm>
#include <mutex>

#include "core/autograd/recompute.h"
#include "runtime/ranks/prepared_parameters.h"
#include "runtime/ranks/random_streams.h"
#include "runtime/step/checkpointing_switch.h"

namespace muster::detail {
namespace {

struct LivingSwitches {
  /// It guards their parameters too.
  std::mutex mutex;
  std::vector<CheckpointingSwitch*> all;
};

/// Never destroyed: an accelerator may be a static object.
LivingSwitches& living_switches() {
  static auto* const switches = new LivingSwitches;
  return *switches;
}

}  // namespace

CheckpointingSwitch::CheckpointingSwitch(bool is_on) : is_on_(is_on) {
  const std::scoped_lock lock(living_switches().mutex);
  living_switches().all.push_back(this);
}

CheckpointingSwitch::~CheckpointingSwitch() {
  const std::scoped_lock lock(living_switches().mutex);
  std::erase(living_switches().all, this);
}

void CheckpointingSwitch::add(const std::vector<at::Tensor>& parameters) {
  const std::scoped_lock lock(living_switches().mutex);
  for (const at::Tensor& parameter : parameters) {
    parameters_.emplace(parameter.unsafeGetTensorImpl(), parameter);
  }
}

void CheckpointingSwitch::clear() {
  const std::scoped_lock lock(living_switches().mutex);
  parameters_.clear();
}

bool CheckpointingSwitch::any_is_on() {
  const std::scoped_lock lock(living_switches().mutex);
  return std::ranges::any_of(living_switches().all, &CheckpointingSwitch::is_on_);
}

bool CheckpointingSwitch::note_use(const at::Tensor& tensor) {
  const std::scoped_lock lock(living_switches().mutex);
  bool is_owned = false;
  bool is_wanted = false;
  for (CheckpointingSwitch* each : living_switches().all) {
    if (!each->parameters_.contains(tensor.unsafeGetTensorImpl())) continue;
    each->is_used_ = true;
    is_owned = true;
    is_wanted |= each->is_on_;
  }
  return is_wanted || !is_owned;
}

bool checkpointing_is_on() { return CheckpointingSwitch::any_is_on(); }

void call_checkpointed(std::function<Tensors()> first, std::function<Tensors(const Tensors&)> again,
                       Tensors inputs, Tensors buffers, bool is_forced) {
  // Before the state of the device's generator is noted for the second call.
  if (c10::GradMode::is_enabled() && any_prepared_parameter()) random_streams::part();
  const auto exempts = [is_forced](const at::Tensor& tensor) {
    return !CheckpointingSwitch::note_use(tensor) && !is_forced;
  };
  core::call_with_recomputation({.first = std::move(first),
                                 .again = std::move(again),
                                 .inputs = std::move(inputs),
                                 .buffers = std::move(buffers),
                                 .exempts = exempts});
}

}  // namespace muster::detail

#include <muster/activation_checkpoint.h>

#include <atomic>

#include "core/torch/recompute.h"
#include "runtime/checkpointing_switch.h"
#include "settings/fail.h"

namespace muster::detail {
namespace {

std::atomic<bool> checkpoints_are_wanted = false;
std::atomic<bool> has_checkpointed = false;

}  // namespace

void set_checkpointing(bool is_on) {
  checkpoints_are_wanted = is_on;
  has_checkpointed = false;
}

bool checkpointing_is_on() { return checkpoints_are_wanted; }
bool checkpointing_is_unused() { return checkpoints_are_wanted && !has_checkpointed; }

Tensors call_checkpointed(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                          Tensors buffers) {
  has_checkpointed = true;
  Tensors results = core::call_with_recomputation(std::move(function), inputs, std::move(buffers));
  if (results.empty()) {
    fail(
        "a checkpointed block returned no tensor that Muster can see, so it would get no gradient; "
        "return a tensor, a standard container of them, or a struct with tie_members");
  }
  return results;
}

}  // namespace muster::detail

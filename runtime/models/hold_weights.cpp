#include <muster/big_model.h>

#include "offload/hold.h"
#include "runtime/optim/owners.h"
#include "runtime/step/training.h"

namespace muster {

Scope hold_weights(ModuleRef module) {
  auto holds = std::make_shared<std::vector<std::shared_ptr<void>>>();
  const core::NamedTensors named_tensors(module);
  for (const core::ModelTensor& entry : named_tensors.tensors) {
    holds->push_back(offload::hold(entry.tensor));
    if (const auto owner = detail::owner_of(entry.shown())) {
      holds->push_back(owner->models().hold(entry.tensor));
    }
  }
  return Scope(detail::Held{std::move(holds)});
}

}  // namespace muster

#include "offload/hold.h"

#include "core/io/archived.h"
#include "core/tensor/operator_call.h"
#include "offload/providers.h"

namespace muster::offload {

std::shared_ptr<void> hold(const at::Tensor& tensor) {
  const core::NoInterception own_operators;
  if (const auto archived = core::Archived::of(tensor)) archived->acquire(tensor);
  const auto weight = std::dynamic_pointer_cast<Offloaded>(core::provider_of(tensor));
  if (!weight) return nullptr;
  weight->hold(tensor);
  return {weight.get(), [weight](void* /*unused*/) {
            const core::NoInterception still_own_operators;
            weight->release(/*was_written=*/true);
          }};
}

}  // namespace muster::offload

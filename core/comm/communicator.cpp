#include "core/comm/communicator.h"

#include <ATen/ops/empty.h>

namespace muster::core {
namespace {

class LoneCommunicator final : public Communicator {
 public:
  LoneCommunicator() : Communicator(0, 1) {}

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    return at::empty({count}, dtype);
  }

  Work start(Collective op) override {
    op.check(1);
    if (op.kind != Collective::Kind::kReduceScatter) return {};
    const at::Tensor part = op.data.view(op.result.sizes());
    if (op.accumulate) {
      op.result.add_(part);
    } else {
      op.result.copy_(part);
    }
    return {};
  }
};

}  // namespace

std::unique_ptr<Communicator> make_lone_communicator() {
  return std::make_unique<LoneCommunicator>();
}

}  // namespace muster::core

#include "core/comm/process_group.h"

#include <ATen/ops/empty.h>

namespace muster::core {
namespace {

class LoneCommunicator final : public ProcessGroup {
 public:
  explicit LoneCommunicator(c10::Device device) : ProcessGroup(0, 1, device) {}

  Work start(Collective op) override {
    check(op);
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

at::Tensor ProcessGroup::allocate(std::int64_t count, at::ScalarType dtype) {
  return at::empty({count}, at::device(device_).dtype(dtype));
}

std::unique_ptr<ProcessGroup> make_local_transport(c10::Device device) {
  return std::make_unique<LoneCommunicator>(device);
}

}  // namespace muster::core

#include "runtime/sharded_step.h"

#include <ATen/ops/zeros.h>
#include <c10/util/Type.h>
#include <torch/optim/lbfgs.h>

#include <algorithm>

#include "core/torch/interceptor.h"
#include "settings/fail.h"

namespace muster::detail {
namespace {

/// Whether the operator makes one number out of many elements of a shard.
bool combines_elements(const core::OperatorCall& call) {
  const std::string_view name = call.name();
  if (!call.op().hasTag(at::Tag::reduction) && name != "aten::dot" && name != "aten::vdot" &&
      name != "aten::_foreach_norm" && name != "aten::frobenius_norm") {
    return false;
  }
  bool has_vector = false;
  call.for_each_tensor(
      [&](const at::Tensor& tensor, bool /*is_written*/) { has_vector |= tensor.dim() > 0; });
  return has_vector;
}

/// L-BFGS takes dot products, sums, and maxima of absolute values.
void complete_across_ranks(core::Communicator& communicator, core::OperatorCall& call) {
  const bool is_max = call.name() == "aten::max";
  const at::Tensor input = call.arguments().front().toTensor();
  if (input.numel() == 0) {
    call.answer({at::zeros({}, input.options())});
  } else {
    call.run();
  }
  communicator.run(core::all_reduce("taking an L-BFGS step", call.result().toTensor(),
                                    is_max ? Reduction::kMax : Reduction::kSum));
}

}  // namespace

at::Tensor step_on_shards(core::Communicator& communicator, torch::optim::Optimizer& optimizer,
                          const torch::optim::Optimizer::LossClosure& closure) {
  const bool is_lbfgs = typeid(optimizer) == typeid(torch::optim::LBFGS);
  const core::HandlerScope watch([&](core::OperatorCall& call) {
    if (!combines_elements(call)) return false;
    const std::string_view name = call.name();
    if (!is_lbfgs || (name != "aten::dot" && name != "aten::sum" && name != "aten::max")) {
      fail(
          "{} calls {}, which combines elements, but under FSDP it sees only flat shards of the "
          "parameters; use DDP, or an optimizer that treats each element by itself",
          c10::demangle(typeid(optimizer).name()), name);
    }
    complete_across_ranks(communicator, call);
    return true;
  });
  if (!closure) return optimizer.step();
  return optimizer.step([&] {
    const core::HandlerScope unwatched(nullptr);
    return closure();
  });
}

}  // namespace muster::detail

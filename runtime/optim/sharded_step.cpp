#include "runtime/optim/sharded_step.h"

#include <ATen/ops/zeros.h>
#include <c10/util/Type.h>
#include <torch/optim.h>

#include <unordered_set>

#include <set>
#include "base/fail.h"
#include "core/tensor/interceptor.h"
#include "runtime/optim/optimizer_fields.h"

namespace muster::detail {
namespace {

namespace optim = torch::optim;

bool has_vector(const core::OperatorCall& call) {
  bool found = false;
  call.for_each_tensor(
      [&](const at::Tensor& tensor, bool /*is_written*/) { found |= tensor.dim() > 0; });
  return found;
}

/// Whether a shard of the operator's result needs only the same shard of its arguments.
bool treats_elements_alone(const core::OperatorCall& call) {
  // These lack the tag.
  static const std::unordered_set<std::string_view> also = {
      "aten::copy_",        "aten::_to_copy",      "aten::fill_",       "aten::zero_",
      "aten::masked_fill_", "aten::normal_",       "aten::uniform_",    "aten::bernoulli_",
      "aten::_fused_adam_", "aten::_fused_adamw_", "aten::_fused_sgd_", "aten::eq_",
      "aten::ne_",          "aten::lt_",           "aten::le_",         "aten::gt_",
      "aten::ge_",          "aten::abs_"};
  const std::string_view name = call.name();
  if (name.starts_with("aten::_foreach_")) {
    return !name.ends_with("_norm") && !name.ends_with("_max") && !name.ends_with("sum") &&
           !name.ends_with("mm");
  }
  return call.op().hasTag(at::Tag::pointwise) || also.contains(name) || !has_vector(call) ||
         call.needs() == core::OperatorCall::Needs::kMetadata;
}

bool refuse_combining(const std::type_info& optimizer, core::OperatorCall& call) {
  if (treats_elements_alone(call)) return false;
  if (call.op().hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
    call.decompose();
    return true;
  }
  fail(
      "{} calls {}, which may combine elements, but under FSDP it sees only flat shards of the "
      "parameters; do not derive it from muster::ElementWise",
      c10::demangle(optimizer.name()), call.name());
}

/// L-BFGS takes dot products, sums, and maxima of absolute values.
bool complete_across_ranks(core::ProcessGroup& process_group, core::OperatorCall& call) {
  const bool is_max = call.name() == "aten::max";
  const bool is_sum = call.name() == "aten::dot" || call.name() == "aten::sum";
  if ((!is_max && !is_sum) || !has_vector(call)) return false;
  const at::Tensor input = call.arguments().front().toTensor();
  if (input.numel() == 0) {
    call.answer({at::zeros({}, input.options())});
  } else {
    call.run();
  }
  process_group.run(core::all_reduce("taking an L-BFGS step", call.result().toTensor(),
                                     is_max ? Reduction::kMax : Reduction::kSum));
  return true;
}

/// Empty for an optimizer that is known to work on shards as it is.
core::HandlerScope::Handler watcher_for(core::ProcessGroup& process_group,
                                        const std::type_info& type) {
  if (is_stock(type)) return nullptr;
  if (type == typeid(optim::LBFGS)) {
    return [&](core::OperatorCall& call) { return complete_across_ranks(process_group, call); };
  }
  return [&](core::OperatorCall& call) { return refuse_combining(type, call); };
}

}  // namespace

at::Tensor step_on_shards(const PreparedModels& models, const optim::Optimizer& optimizer,
                          const Update& update, const optim::Optimizer::LossClosure& closure) {
  // Null stands for whole parameters.
  std::set<core::ProcessGroup*> holders;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      holders.insert(models.is_shard(tensor) ? models.holders_of(tensor) : nullptr);
    }
  }
  const bool mixes = holders.size() > 1;
  holders.erase(nullptr);
  if (holders.empty()) return update(closure);
  if (mixes && typeid(optimizer) == typeid(optim::LBFGS)) {
    fail(
        "L-BFGS cannot mix sharded parameters with those of --fsdp-ignored-modules or of another "
        "plan, or with tensors of no prepared model; register them all in the model, and ignore "
        "none");
  }
  const core::HandlerScope watch(watcher_for(**holders.begin(), typeid(optimizer)));
  if (!closure) return update(nullptr);
  return update([&] {
    const core::HandlerScope unwatched(nullptr);
    return closure();
  });
}

}  // namespace muster::detail

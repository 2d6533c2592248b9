#include "parallel/context/row_rules.h"

#include <ATen/Context.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/dropout_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <unordered_map>

#include "core/mixed_seed.h"
#include "core/torch/default_generators.h"
#include "parallel/rules/rules.h"

namespace muster::cp {
namespace {

using core::OperatorCall;

/// A call whose arguments of some names have a row for each position.
class RowCall {
 public:
  RowCall(OperatorCall& call, std::initializer_list<std::string_view> names)
      : call_(call), arguments_(call.arguments().begin(), call.arguments().end()) {
    for (const std::string_view name : names) {
      const auto index = call.op().schema().argumentIndexWithName(name);
      if (!index || arguments_[*index].toTensor().dim() == 0) continue;
      places_.push_back(*index);
      const auto slice = slicing_ ? std::nullopt : core::slice_of(arguments_[*index].toTensor());
      if (slice) slicing_ = slice->slicing;
    }
  }

  c10::IValue& operator[](std::string_view name) {
    return arguments_.at(call_.op().schema().argumentIndexWithName(name).value());
  }
  /// Whether they are sliced along one of their first dimensions, and agree in it.
  bool is_sliced_within(std::int64_t dims) const {
    return slicing_ && slicing_->dim < dims &&
           std::ranges::all_of(
               places_,
               [&](std::size_t place) {
                 const at::Tensor& tensor = arguments_[place].toTensor();
                 return slicing_->dim < tensor.dim() &&
                        tensor.size(slicing_->dim) == slicing_->owners.size();
               });
  }
  const core::Slicing& slicing() const { return slicing_.value(); }

  /// Runs it on this rank's rows, and leaves it open.
  c10::Stack run() {
    const std::string tag = rules::gather_tag(call_);
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      if (!arguments_[i].isTensor()) continue;
      const at::Tensor tensor = arguments_[i].toTensor();
      arguments_[i] = std::ranges::count(places_, i) > 0
                          ? core::local_part(tensor, slicing(), tag).contiguous()
                          : core::unsliced(tensor, tag);
    }
    return rules::run_on(call_, arguments_);
  }

  /// Ends it. Its first `sliced` results have rows too, and the rest are sums over them.
  bool answer(std::size_t sliced) {
    c10::Stack results = run();
    for (std::size_t i = 0; i < results.size(); ++i) {
      const at::Tensor local = results[i].toTensor();
      if (!local.defined()) continue;
      results[i] = i < sliced ? core::make_sliced(local, slicing())
                              : rules::sum_over_ranks(local, slicing());
    }
    call_.answer(std::move(results));
    return true;
  }

 private:
  OperatorCall& call_;
  c10::Stack arguments_;
  std::vector<std::size_t> places_;
  std::optional<core::Slicing> slicing_;
};

bool lookup_rule(OperatorCall& call) {
  RowCall rows(call, {"indices", "grad_output"});
  const bool is_backward = call.name().ends_with("_backward");
  return !rows["scale_grad_by_freq"].toBool() &&
         rows.is_sliced_within(rows["indices"].toTensor().dim()) &&
         rows.answer(is_backward ? 0 : 1);
}

bool normalisation_rule(OperatorCall& call) {
  RowCall rows(call, {"input", "grad_out", "mean", "rstd"});
  const auto normalised = static_cast<std::int64_t>(rows["normalized_shape"].toListRef().size());
  return rows.is_sliced_within(rows["input"].toTensor().dim() - normalised) &&
         rows.answer(call.name().ends_with("_backward") ? 1 : 3);
}

// Each rank draws the mask of its own rows only. Their generators stay alike.
bool row_dropout_rule(OperatorCall& call) {
  RowCall rows(call, {"input"});
  const at::Tensor input = rows["input"].toTensor();
  if (!rows.is_sliced_within(input.dim())) return false;
  core::Generators own(
      core::mixed_seed({next_common_seed(input.device()),
                        static_cast<std::uint64_t>(rows.slicing().group->rank())}));
  const core::GeneratorScope scope(own);
  return rows.answer(2);
}

bool likelihood_rule(OperatorCall& call) {
  RowCall rows(call, {"self", "target", "grad_output"});
  if (rows["self"].toTensor().dim() != 2 || !rows.is_sliced_within(1)) return false;
  const std::int64_t reduction = rows["reduction"].toInt();
  if (call.name().ends_with("_backward")) return rows.answer(1);
  if (reduction == at::Reduction::None) {
    const c10::Stack results = rows.run();
    call.answer({core::make_sliced(results[0].toTensor(), rows.slicing()), results[1]});
    return true;
  }
  rows["reduction"] = std::int64_t{at::Reduction::Sum};
  const c10::Stack results = rows.run();
  const at::Tensor own = at::stack({results[0].toTensor(), results[1].toTensor()});
  const at::Tensor sums = own.to(at::promoteTypes(own.scalar_type(), at::kFloat));
  rows.slicing().group->run_in_stream(
      core::all_reduce("adding up the loss of a sequence", sums, Reduction::kSum));
  const at::Tensor loss = reduction == at::Reduction::Mean ? sums[0].div(sums[1]) : sums[0].clone();
  call.answer({loss.to(own.scalar_type()), sums[1].clone().to(own.scalar_type())});
  return true;
}

rules::Rule find_row_rule(const c10::FunctionSchema& schema) {
  static const std::unordered_map<std::string_view, rules::Rule> named = {
      {"aten::embedding", lookup_rule},
      {"aten::embedding_dense_backward", lookup_rule},
      {"aten::native_layer_norm", normalisation_rule},
      {"aten::native_layer_norm_backward", normalisation_rule},
      {"aten::_fused_rms_norm", normalisation_rule},
      {"aten::_fused_rms_norm_backward", normalisation_rule},
      {"aten::native_dropout", row_dropout_rule},
      {"aten::nll_loss_forward", likelihood_rule},
      {"aten::nll_loss_backward", likelihood_rule}};
  const auto found = named.find(schema.name());
  return found != named.end() ? found->second : nullptr;
}

/// On the CPU, LibTorch's own would draw and keep the noise of the whole sequence.
at::Tensor dropout_kernel(const at::Tensor& input, double rate, bool trains) {
  return trains && rate > 0 && rate < 1 && core::context_slice_of(input)
             ? std::get<0>(at::native_dropout(input, rate, trains))
             : at::native::dropout(input, rate, trains);
}

}  // namespace

void install_row_rules() {
  rules::install(core::SliceAxis::kContext, find_row_rule);
  // Never destroyed: operators may still run while the process exits.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
  library->impl("dropout", torch::dispatch(c10::DispatchKey::AutogradCPU, &dropout_kernel));
}

std::uint64_t next_common_seed(c10::Device device) {
  at::empty({1}, at::device(device)).uniform_();
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  return std::hash<std::string_view>{}(
      {static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
}

}  // namespace muster::cp

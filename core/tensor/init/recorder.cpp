#include "core/tensor/init/recorder.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <muster/empty_init.h>

#include <algorithm>
#include <unordered_set>

#include "core/tensor/init/deferred.h"
#include "core/tensor/interceptor.h"

namespace muster::core {
namespace {

/// Plain tensors up to this size are computed at once, so that constructors can read them freely.
constexpr std::size_t kSmallBytes = std::size_t{16} << 10;

thread_local bool constructing = false;

using Names = std::unordered_set<std::string_view>;

bool makes_blank(std::string_view name) {
  static const Names names = {"aten::empty",      "aten::empty_strided",    "aten::zeros",
                              "aten::empty_like", "aten::zeros_like",       "aten::new_empty",
                              "aten::new_zeros",  "aten::new_empty_strided"};
  return names.contains(name);
}

bool overwrites_first_argument(std::string_view name) {
  static const Names names = {"aten::fill_", "aten::zero_", "aten::copy_", "aten::normal_",
                              "aten::uniform_"};
  return names.contains(name);
}

/// What a call's tensors amount to.
struct Survey {
  std::size_t tensors = 0;
  std::size_t written = 0;
  /// Some tensor is hollow, or is blank and too large to touch for nothing.
  bool has_deferred = false;
  bool has_unusual = false;
  /// A deferred tensor that is read is a trainable parameter, or was computed from one.
  bool reads_parameter = false;
  /// Such a tensor would pass a gradient on, or would have if its history had been kept.
  bool loses_autograd = false;
  /// An ordinary tensor that is read would pass a gradient on.
  bool needs_autograd = false;
  /// An ordinary tensor is more than a number, and so may be a batch.
  bool reads_data = false;

  explicit Survey(const OperatorCall& call) {
    call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
      ++tensors;
      written += is_written ? 1 : 0;
      has_unusual |= !tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.is_quantized() ||
                     tensor.is_conj() || tensor.is_neg();
      const auto deferred = Deferred::of(tensor);
      has_deferred |=
          deferred && (deferred->is_hollow() ||
                       (tensor.storage().nbytes() > kSmallBytes && deferred->can_record()));
      if (!is_written) note_read(tensor, deferred.get());
    });
  }

  bool passes_gradient() const { return loses_autograd || needs_autograd; }

 private:
  void note_read(const at::Tensor& tensor, const Deferred* deferred) {
    const bool has_gradient = tensor.requires_grad() && c10::GradMode::is_enabled();
    if (deferred == nullptr) {
      needs_autograd |= has_gradient;
      reads_data |= tensor.dim() > 0;
    } else {
      reads_parameter |= tensor.requires_grad() || deferred->lost_autograd();
      loses_autograd |= has_gradient || deferred->lost_autograd();
    }
  }
};

bool is_random(const OperatorCall& call) {
  return call.op().hasTag(at::Tag::nondeterministic_seeded);
}

bool is_copy(const OperatorCall& call) {
  return call.name() == "aten::_to_copy" || call.name() == "aten::clone";
}

void set_device(const OperatorCall& call, std::vector<c10::IValue>& arguments, c10::Device device) {
  const auto& formal = call.op().schema().arguments();
  for (std::size_t i = 0; i < formal.size(); ++i) {
    if (formal[i].name() == "device") arguments[i] = device;
  }
}

/// The results' layouts, found by running the operator on meta tensors. Empty if that cannot be
/// done, or if the results are not plain, new tensors.
std::vector<at::Tensor> predict_results(const OperatorCall& call) {
  std::vector<at::Tensor> seen;
  c10::Stack stack = map_tensors(call.arguments(), [&](const at::Tensor& tensor) {
    // A number passed as a tensor must stay as it is, or it would change the result's type.
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    return seen.emplace_back(
        at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta)));
  });
  set_device(call, stack, at::kMeta);
  try {
    call.op().callBoxed(stack);
  } catch (const c10::Error&) {
    return {};  // If the arguments are at fault, the real operator will say so.
  }
  std::vector<at::Tensor> results;
  for (const c10::IValue& value : stack) {
    if (!value.isTensor()) return {};
    const at::Tensor& result = value.toTensor();
    const auto is_alias = [&](const at::Tensor& other) { return result.is_alias_of(other); };
    if (!result.defined() || !result.is_meta() || result.layout() != at::kStrided ||
        result.is_quantized() || result.numel() == 0 || std::ranges::any_of(seen, is_alias)) {
      return {};
    }
    seen.push_back(result);
    results.push_back(result);
  }
  return results;
}

/// Draws from the generator that the operator would have used, and leaves replay to the default
/// one.
std::uint64_t draw_seed(std::vector<c10::IValue>& arguments) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  for (c10::IValue& argument : arguments) {
    if (!argument.isGenerator()) continue;
    if (argument.toGenerator().defined()) generator = argument.toGenerator();
    argument = c10::IValue();
  }
  const std::scoped_lock lock(generator.mutex());
  return at::check_generator<at::CPUGeneratorImpl>(generator)->random64();
}

Tape::Step make_step(const OperatorCall& call) {
  Tape::Step step{.op = call.op()};
  step.arguments = map_tensors(call.arguments(), [&](const at::Tensor& tensor) {
    if (const auto deferred = Deferred::of(tensor); deferred && deferred->can_record()) {
      step.tensors.emplace_back(deferred->record(tensor));
      return at::empty_strided({}, {}, at::TensorOptions(at::kMeta));  // A placeholder.
    }
    step.tensors.emplace_back();
    // The caller may change or free it before replay.
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  });
  set_device(call, step.arguments, at::kCPU);
  if (is_random(call)) step.seed = draw_seed(step.arguments);
  return step;
}

bool record_change(OperatorCall& call, const Survey& survey) {
  const auto& schema = call.op().schema();
  if (survey.written != 1 || schema.returns().size() != 1 || !call.arguments().front().isTensor() ||
      !schema.is_mutable({c10::SchemaArgType::input, 0}) ||
      call.op().hasTag(at::Tag::inplace_view)) {
    return false;
  }
  const at::Tensor target = call.arguments().front().toTensor();
  const auto deferred = Deferred::of(target);
  if (!deferred || !deferred->can_record() || !(survey.has_deferred || is_random(call))) {
    return false;
  }

  Tape::Step step = make_step(call);
  step.overwrites = overwrites_first_argument(call.name()) && fills_its_storage(target);
  deferred->tape().add_step(std::move(step));
  if (survey.loses_autograd && !constructing) deferred->lose_autograd();
  call.answer({target});
  return true;
}

bool record_creation(OperatorCall& call, const Survey& survey) {
  // Those that take only their shape from a tensor, such as `ones_like`, count as factories too.
  const bool is_factory = survey.tensors == 0 || call.needs() == OperatorCall::Needs::kMetadata;
  if (!survey.has_deferred && !is_factory) return false;
  const std::vector<at::Tensor> layouts = predict_results(call);
  if (layouts.empty()) return false;
  if (makes_blank(call.name())) {
    call.answer({Deferred::make_blank(layouts.front())});
    return true;
  }
  if (is_factory && !is_random(call) && layouts.front().nbytes() <= kSmallBytes) return false;

  // Computed on demand, such a value would ignore the checkpoint that is yet to be loaded.
  const bool is_derived =
      survey.passes_gradient() || (survey.reads_parameter && !constructing && !is_copy(call));
  Tape::Step step = make_step(call);
  std::vector<c10::IValue> results;
  std::shared_ptr<Deferred> deferred;
  for (const at::Tensor& layout : layouts) {
    const at::Tensor result = Deferred::make_recorded(layout, is_derived && !is_factory);
    deferred = Deferred::of(result);
    step.results.push_back(deferred->record(result));
    results.emplace_back(result);
  }
  deferred->tape().add_step(std::move(step));
  call.answer(std::move(results));
  return true;
}

/// Whether the operator gives a new tensor the shape of another: `ones_like`, `new_zeros`.
bool copies_layout(std::string_view name) {
  return name.ends_with("_like") || name.starts_with("aten::new_");
}

bool record(OperatorCall& call, const Survey& survey) {
  const bool is_view =
      call.needs() == OperatorCall::Needs::kMetadata && !copies_layout(call.name());
  const bool wants_meta = std::ranges::any_of(call.arguments(), [](const c10::IValue& argument) {
    return argument.isDevice() && argument.toDevice().is_meta();
  });
  bool has_other_provider = false;
  call.for_each_tensor([&](const at::Tensor& tensor, bool /*is_written*/) {
    has_other_provider |= provider_of(tensor) && !Deferred::of(tensor);
  });
  if (is_view || wants_meta || has_other_provider || survey.has_unusual) return false;

  const std::scoped_lock lock(Deferred::mutex());
  const NoInterception no_interception;
  const c10::NoGradGuard no_grad;
  return survey.written > 0 ? record_change(call, survey) : record_creation(call, survey);
}

/// As `weight * 0.5` or `weight.norm()` may, for a `set_data` or a `copy_`.
bool may_compute_weights(const OperatorCall& call, const Survey& survey) {
  return survey.reads_parameter && (call.op().hasTag(at::Tag::pointwise) ||
                                    (!survey.reads_data && !c10::GradMode::is_enabled()));
}

/// For an initialiser that cannot be recorded, such as `eye_`, or a copy into an ordinary tensor.
void materialise_for_change(const OperatorCall& call) {
  if (call.needs() != OperatorCall::Needs::kValues) return;
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (is_written || call.name() == "aten::copy_") materialise(tensor, /*keep_values=*/true);
  });
}

}  // namespace

bool is_constructing() { return constructing; }

bool record_after_construction(OperatorCall& call) {
  if (constructing) return false;
  const Survey survey(call);
  // `prepare` moves parameters. Anything else that is sent to a device must really get there.
  const bool must_move = !survey.passes_gradient() &&
                         std::ranges::any_of(call.arguments(), [](const c10::IValue& argument) {
                           return argument.isDevice() && !argument.toDevice().is_cpu();
                         });
  if (must_move) return false;
  if (is_copy(call) || copies_layout(call.name())) return record(call, survey);
  if (survey.needs_autograd) return false;
  if (survey.written == 0) return may_compute_weights(call, survey) && record(call, survey);
  if (record(call, survey)) return true;
  materialise_for_change(call);
  return false;
}

}  // namespace muster::core

void muster::detail::run_with_empty_weights(const std::function<void()>& body) {
  const core::HandlerScope scope(
      [](core::OperatorCall& call) { return core::record(call, core::Survey(call)); });
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(core::constructing, true)] { core::constructing = outer; });
  body();
}

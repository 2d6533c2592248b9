#include "core/quant/quantized.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "base/fail.h"
#include "core/autograd/backward_hooks.h"
#include "core/half_types.h"
#include "core/io/archived.h"
#include "core/io/checkpoint.h"
#include "core/layout/sliced_storage.h"
#include "core/tensor/init/deferred.h"
#include "core/tensor/interceptor.h"
#include "core/torch/autocast.h"

namespace muster::core {
namespace {

/// Whatever mode the program is in.
class PlainOperators {
  c10::InferenceMode ordinary_tensors_{false};
  c10::NoGradGuard no_grad_;
  NoInterception no_interception_;
  AutocastScope full_precision_{c10::kCPU, std::nullopt};
};

/// Provides a packed tensor whose weight has not been given its values yet.
class PackedLater final : public Pending {
 public:
  PackedLater(const Packing& packing, at::Tensor weight, std::string name)
      : packing_(packing), weight_(std::move(weight)), name_(std::move(name)) {}

  at::Tensor values(const at::Tensor& tensor) const override {
    return make_view(pack(), tensor.sizes(), tensor.strides(), tensor.storage_offset(),
                     tensor.scalar_type());
  }
  at::Tensor converted(const at::Tensor& tensor, at::ScalarType dtype) const override {
    return values(tensor).to(dtype);
  }
  void materialise(const at::Tensor& tensor) override {
    unbind(tensor.storage(), take_memory(pack()));
  }
  void acquire(const at::Tensor& tensor) override {
    if (!Deferred::of(weight_)) return materialise(tensor);
    fail(
        "'{}' from init_empty_weights was used before it had values; call Accelerator::prepare on "
        "its model first, or dispatch it",
        name_);
  }

 private:
  c10::Storage pack() const {
    const PlainOperators plain;
    return packing_.pack(values_of(weight_), name_).storage();
  }

  Packing packing_;
  at::Tensor weight_;
  std::string name_;
};

bool is_plain_on_cpu(const at::Tensor& input) {
  return input.is_cpu() && input.layout() == at::kStrided && !input.is_nested() &&
         input.numel() > 0 && input.dim() > 0 && !provider_of(input) && !SlicedStorage::of(input) &&
         (input.scalar_type() == at::kFloat || is_half_type(input.scalar_type()));
}

}  // namespace

void Quantized::convert(const at::Tensor& weight, const Packing& packing, const std::string& name) {
  const bool is_archived = Archived::of(weight) != nullptr;
  at::Tensor packed;
  {
    const PlainOperators plain;
    if (Pending::of(weight)) {
      const at::Tensor original =
          make_hollow(weight.sizes(), weight.strides(), weight.scalar_type(), weight.device());
      swap_memory(original.storage(), weight.storage());
      hollow_out(original.storage(), "It has no values yet.");
      packed = make_hollow({packing.bytes()}, {1}, at::kByte, c10::kCPU);
      Archived::leave_pending(packed.storage(),
                              std::make_shared<PackedLater>(packing, original, name));
    } else {
      packed = packing.pack(weight, name).to(weight.device());
    }
  }
  const auto provider = std::make_shared<Quantized>(packing, packed, name, is_archived);
  weight.set_requires_grad(false);
  weight.mutable_grad().reset();
  bind_provider(weight.storage(), provider);
  hollow_out(weight.storage(), provider->explanation());
  intercept_wherever_used(weight);
}

std::shared_ptr<Quantized> Quantized::of(const at::Tensor& tensor) {
  return std::dynamic_pointer_cast<Quantized>(provider_of(tensor));
}

at::Tensor Quantized::stored_form(const at::Tensor& tensor) {
  const std::shared_ptr<Quantized> quantized = tensor.defined() ? of(tensor) : nullptr;
  return quantized ? quantized->packed_ : tensor;
}

void Quantized::follow_packed(const at::Tensor& weight, at::ScalarType dtype) {
  const std::shared_ptr<Quantized> provider = of(weight);
  const c10::Device device = provider->packed_.device();
  if (weight.device() == device && weight.scalar_type() == dtype) return;
  {
    const NoInterception own_operators;
    const c10::InferenceMode as_it_was_made(weight.is_inference());
    weight.set_data(make_hollow(weight.sizes(), weight.strides(), dtype, device));
  }
  bind_provider(weight.storage(), provider);
  hollow_out(weight.storage(), provider->explanation());
  intercept_wherever_used(weight);
}

at::Tensor Quantized::read_packed(const StoredTensor& stored, at::ScalarType dtype) const {
  const PlainOperators plain;
  const at::Tensor weight = at::empty(stored.spec.shape, dtype);
  read_elements(stored, 0, weight.view(-1));
  require_unchanged(*stored.file);
  return packing_.pack(weight, name_);
}

std::string Quantized::explanation() const {
  return fmt::format(
      "'{}' is quantised, and has values only while an operator uses it. Use a clone() of it.",
      name_);
}

void Quantized::refuse_changes(const OperatorCall& call) const {
  // `Module::to` ends in `set_data`, and this question is all that the dispatcher sees of that.
  bool is_changed = call.name() == "aten::_has_compatible_shallow_copy_type" &&
                    of(call.arguments()[0].toTensor()) != of(call.arguments()[1].toTensor());
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (provider_of(tensor).get() != this) return;
    is_changed |= (is_written && call.needs() == OperatorCall::Needs::kValues) ||
                  (tensor.requires_grad() && c10::GradMode::is_enabled());
  });
  if (!is_changed) return;
  fail(
      "'{}' is quantised, so it cannot be trained, changed, moved or given another type; do that "
      "before quantize(), list its layer in `keep`, or train a LoRA adapter on it",
      name_);
}

at::Tensor Quantized::with_packed(const std::function<at::Tensor()>& compute) const {
  const NoInterception own_operators;
  const AutocastScope full_precision(packed_.device().type(), std::nullopt);
  const std::shared_ptr<Provider> provider = provider_of(packed_);
  if (!provider) return compute();
  provider->acquire(packed_);
  const auto release = c10::make_scope_exit([&] { provider->release(/*was_written=*/false); });
  provider->before_run();
  at::Tensor result = compute();
  provider->after_run();
  return result;
}

bool Quantized::run_product(OperatorCall& call) const {
  const auto arguments = call.arguments();
  const bool is_linear = call.name() == "aten::linear";
  const bool is_addmm = call.name() == "aten::addmm" && arguments.size() == 5 &&
                        arguments[3].toScalar().equal(1) && arguments[4].toScalar().equal(1);
  const bool is_mm = call.name() == "aten::mm" || call.name() == "aten::matmul";
  if ((!is_linear && !is_addmm && !is_mm) || !call.op().operator_name().overload_name.empty()) {
    return false;
  }
  const at::Tensor input = arguments[is_addmm ? 1 : 0].toTensor();
  const at::Tensor weight = arguments[is_addmm ? 2 : 1].toTensor();
  at::Tensor bias;
  if (!is_mm) bias = arguments[is_addmm ? 0 : 2].toOptional<at::Tensor>().value_or(bias);
  // Any view of it may come here. Only the whole, the right way round, is the packed matrix.
  const std::int64_t input_dim = is_linear ? 1 : 0;
  if (provider_of(weight).get() != this || weight.dim() != 2 || !fills_its_storage(weight) ||
      weight.size(input_dim) != packing_.inputs ||
      weight.stride(input_dim) != (packing_.is_transposed ? packing_.outputs : 1) ||
      !packed_.is_cpu() || !is_plain_on_cpu(input) || input.size(-1) != packing_.inputs) {
    return false;
  }
  const std::optional<at::ScalarType> autocast = autocast_type_for(input, weight);
  if (!autocast && input.scalar_type() != weight.scalar_type()) return false;
  std::vector<std::int64_t> shape = input.sizes().vec();
  shape.back() = packing_.outputs;
  at::Tensor result = with_packed([&] {
    return packing_.multiply(input.reshape({-1, packing_.inputs}), packed_)
        .to(autocast.value_or(input.scalar_type()))
        .view(shape);
  });
  if (bias.defined()) result.add_(bias);
  if (autocast && (input.key_set() | weight.key_set()).has_any(kPrecisionKeys)) {
    set_model_autocast(result, autocast);
  }
  call.answer({std::move(result)});
  return true;
}

bool Quantized::take_over(OperatorCall& call) {
  refuse_changes(call);
  // A backward pass has no gradient to record either, but its own must not be rounded.
  return !c10::GradMode::is_enabled() && !in_backward_pass() && run_product(call);
}

void Quantized::acquire(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  const auto is_its = [&](const auto& entry) { return is_on(tensor, entry.first); };
  if (std::ranges::none_of(expanded_, is_its)) {
    const at::Tensor values = with_packed([&] {
      const c10::InferenceMode ordinary_tensors(false);
      return packing_.expand(packed_, tensor.scalar_type()).to(tensor.device());
    });
    lend(tensor.storage(), values.mutable_data_ptr());
    expanded_.emplace_back(tensor.storage(), values);
  }
  ++users_;
}

void Quantized::release(bool /*was_written*/) {
  const std::scoped_lock lock(mutex_);
  if (--users_ > 0) return;
  for (const auto& [storage, values] : std::exchange(expanded_, {})) {
    hollow_out(storage, explanation());
  }
}

}  // namespace muster::core

#include "core/tensor/adapter.h"

#include <ATen/ops/alias.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/linear.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "base/fail.h"
#include "core/tensor/operator_call.h"

namespace muster::core {
namespace {

class AdapterRegistry {
 public:
  static AdapterRegistry& get() {
    // Never destroyed: operators may still run while the process exits.
    static auto* const registry = new AdapterRegistry;
    return *registry;
  }

  void add(const at::Tensor& weight, Adapter adapter) {
    const std::scoped_lock lock(mutex_);
    if (weights_.size() > 2 * size_after_sweep_) {
      std::erase_if(weights_, [](const auto& entry) { return entry.second.weight.expired(); });
      std::erase_if(parameters_, [](const auto& entry) { return entry.second.expired(); });
      size_after_sweep_ = weights_.size();
    }
    const auto keep = [&](at::Tensor parameter) {
      const void* address = parameter.unsafeGetTensorImpl();
      return parameters_.emplace(address, parameter.unsafeReleaseIntrusivePtr()).first->second;
    };
    Weak down = keep(std::move(adapter.down));
    Weak up = keep(std::move(adapter.up));
    weights_.insert_or_assign(
        weight.unsafeGetTensorImpl(),
        Entry{Weak(weight.getIntrusivePtr()), std::move(down), std::move(up), std::move(adapter)});
  }

  std::optional<Adapter> find(const at::Tensor& weight) const {
    const std::scoped_lock lock(mutex_);
    const auto found = weights_.find(weight.unsafeGetTensorImpl());
    if (found == weights_.end() || found->second.down.expired() || found->second.up.expired()) {
      return std::nullopt;
    }
    Adapter adapter = found->second.rest;
    adapter.down = at::Tensor(found->second.down.lock());
    adapter.up = at::Tensor(found->second.up.lock());
    return adapter;
  }

  bool has_parameter(const at::Tensor& tensor) const {
    const std::scoped_lock lock(mutex_);
    return parameters_.contains(tensor.unsafeGetTensorImpl());
  }

 private:
  /// It keeps an address from being used again, and not the tensor's memory.
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Entry {
    Weak weight;
    Weak down;
    Weak up;
    Adapter rest;
  };

  mutable std::mutex mutex_;
  std::unordered_map<const void*, Entry> weights_;
  std::unordered_map<const void*, Weak> parameters_;
  std::size_t size_after_sweep_ = 0;
};

double dropout_of(const Adapter& adapter) {
  const auto layer = adapter.layer.lock();
  return layer && layer->is_training() ? adapter.options->dropout : 0;
}

std::span<c10::IValue> arguments_on(c10::Stack& stack, const c10::OperatorHandle& op) {
  return std::span(stack).last(op.schema().arguments().size());
}

void run_below_adapters(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        c10::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kAdapterKey),
                     stack);
}

void run_on_merged(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  bool has_merged = false;
  const auto arguments = arguments_on(*stack, op);
  const auto merge = [&](const at::Tensor& tensor) {
    at::Tensor merged = with_adapter(tensor);
    has_merged |= !merged.is_same(tensor);
    return merged;
  };
  std::ranges::move(map_tensors(c10::ArrayRef(arguments.data(), arguments.size()), merge),
                    arguments.begin());
  has_merged ? op.callBoxed(stack) : run_below_adapters(op, keys, stack);
}

void run_product(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto arguments = arguments_on(*stack, op);
  const bool is_addmm = op.operator_name().name == "aten::addmm";
  c10::IValue& weight = arguments[is_addmm ? 2 : 1];
  const std::optional<Adapter> adapter = adapter_of(weight.toTensor());
  const bool transposes = op.operator_name().name == "aten::linear";
  if (!adapter || adapter->is_transposed == transposes ||
      (is_addmm && !arguments[4].toScalar().equal(1))) {
    run_on_merged(op, keys, stack);
    return;
  }
  at::Tensor input = arguments[is_addmm ? 1 : 0].toTensor();
  // The backward pass gets what this one is given, and must not find the adapter again.
  weight = at::alias(weight.toTensor());
  op.callBoxed(stack);
  const at::Tensor plain = stack->back().toTensor();
  if (!autocast_type_for(input, adapter->down)) input = input.to(adapter->down.scalar_type());
  if (const double rate = dropout_of(*adapter); rate > 0) input = at::dropout(input, rate, true);
  const at::Tensor added =
      at::linear(at::linear(input, adapter->down).mul(adapter->scale()), adapter->up);
  stack->back() = plain.add(added).to(plain.scalar_type());
}

void run_and_hand_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto arguments = arguments_on(*stack, op);
  std::optional<Adapter> adapter = adapter_of(arguments.front().toTensor());
  const std::string_view name = op.operator_name().name;
  if (adapter && (name == "aten::t" || (name == "aten::transpose" &&
                                        (arguments[1].toInt() - arguments[2].toInt()) % 2 != 0))) {
    adapter->is_transposed = !adapter->is_transposed;
  }
  run_below_adapters(op, keys, stack);
  const at::Tensor& result = stack->back().toTensor();
  if (adapter && !result.key_set().has(kAdapterKey)) attach_adapter(result, std::move(*adapter));
}

const torch::Library* register_adapter_kernels() {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", kAdapterKey, __FILE__, __LINE__);
  for (const char* name : {"linear", "addmm", "mm", "matmul"}) {
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_product>());
  }
  for (const char* name : {"permute", "einsum", "mv", "addmv"}) {
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_merged>());
  }
  for (const char* name : {"t", "transpose.int", "contiguous", "to.dtype", "to.device", "to.other",
                           "to.dtype_layout", "type_as"}) {
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_and_hand_on>());
  }
  return library;
}

}  // namespace

at::Tensor Adapter::difference() const {
  const at::Tensor product = up.mul(scale()).mm(down);
  return is_transposed ? product.t() : product;
}

void attach_adapter(const at::Tensor& weight, Adapter adapter) {
  [[maybe_unused]] static const torch::Library* const registration = register_adapter_kernels();
  AdapterRegistry::get().add(weight, std::move(adapter));
  keys_of(weight) = weight.key_set().add(kAdapterKey);
}

std::optional<Adapter> adapter_of(const at::Tensor& weight) {
  return weight.key_set().has(kAdapterKey) ? AdapterRegistry::get().find(weight) : std::nullopt;
}

bool is_adapter_parameter(const at::Tensor& tensor) {
  return AdapterRegistry::get().has_parameter(tensor);
}

at::Tensor with_adapter(const at::Tensor& weight) {
  const std::optional<Adapter> adapter = adapter_of(weight);
  if (!adapter) return weight;
  if (dropout_of(*adapter) > 0) {
    fail(
        "a layer with a LoRA adapter uses its weight in another way than a plain product, so the "
        "adapter's dropout cannot apply; set that to 0, or leave the layer out of the targets");
  }
  return weight.add(adapter->difference()).to(weight.scalar_type());
}

}  // namespace muster::core

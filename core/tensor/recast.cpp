#include "core/tensor/recast.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/fail.h"
#include "core/tensor/storage.h"
#include "core/text.h"

namespace muster::core {
namespace {

constexpr const char* kRecastExplanation =
    "This is a half-precision copy of a sharded weight, and has values only while an operator "
    "uses it.";

class Recast final : public Provider {
 public:
  Recast(const at::Tensor& copy, at::Tensor source)
      : source_(std::move(source)),
        version_(source_._version()),
        strides_(copy.strides().vec()),
        dtype_(copy.scalar_type()) {}

  void acquire(const at::Tensor& tensor) override {
    if (users_ == 0) {
      values_ = cast();
      storage_ = tensor.storage();
      lend(storage_, values_.mutable_data_ptr());
    }
    ++users_;
  }

  void release(bool /*was_written*/) override {
    if (--users_ > 0) return;
    hollow_out(std::exchange(storage_, {}), kRecastExplanation);
    values_.reset();
  }

 private:
  at::Tensor cast() const {
    const std::shared_ptr<Provider> provider = provider_of(source_);
    if (!provider || source_._version() != version_) {
      fail(
          "a weight of shape {} was changed, by an optimizer's step or in place, between a forward "
          "pass and its backward pass; call backward() first",
          shape_text(source_.sizes()));
    }
    const c10::NoGradGuard no_grad;
    at::Tensor values = source_;
    if (provider->half_type() == dtype_) {
      values = provider->acquire_for_cast(source_);
    } else {
      provider->acquire(source_);
    }
    const auto release = c10::make_scope_exit([&] { provider->release(/*was_written=*/false); });
    // It keeps the provider's buffer alive by itself.
    if (values.scalar_type() == dtype_ && values.strides() == at::IntArrayRef(strides_)) {
      return values;
    }
    return at::empty_strided(source_.sizes(), strides_, source_.options().dtype(dtype_))
        .copy_(values);
  }

  at::Tensor source_;
  std::int64_t version_;
  std::vector<std::int64_t> strides_;
  at::ScalarType dtype_;
  int users_ = 0;
  /// Only while in use, because the storage owns this provider.
  c10::Storage storage_;
  at::Tensor values_;
};

at::Tensor hollow_cast(const at::Tensor& source, at::ScalarType dtype) {
  const std::vector<std::int64_t> strides =
      source.is_non_overlapping_and_dense()
          ? source.strides().vec()
          : at::infer_dense_strides(source.sizes(), source.strides());
  at::Tensor copy = make_hollow(source.sizes(), strides, dtype, source.device());
  recast_on_use(copy, source);
  return copy;
}

struct CastOnUse : torch::autograd::Function<CastOnUse> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& source,
                            at::ScalarType dtype) {
    context->set_materialize_grads(false);
    return hollow_cast(source, dtype);
  }

  /// The engine converts a gradient to the type of its tensor.
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients.front(), at::Tensor()};
  }
};

}  // namespace

at::Tensor cast_on_use(const at::Tensor& source, at::ScalarType dtype) {
  const bool is_recorded = c10::GradMode::is_enabled() && source.requires_grad();
  return is_recorded ? CastOnUse::apply(source, dtype) : hollow_cast(source, dtype);
}

void cast_now(const at::Tensor& copy) {
  const c10::NoGradGuard no_grad;
  const std::shared_ptr<Provider> provider = provider_of(copy);
  at::Tensor values;
  {
    provider->acquire(copy);
    const auto release = c10::make_scope_exit([&] { provider->release(/*was_written=*/false); });
    values = copy.clone();
  }
  unbind(copy.storage(), take_memory(values.storage()));
}

void recast_on_use(const at::Tensor& copy, const at::Tensor& source) {
  // Without a provider any more, it was an empty tensor that has now been given its values.
  if (!provider_of(source) || source.is_inference()) return;
  bind_provider(copy.storage(), std::make_shared<Recast>(copy, source));
  hollow_out(copy.storage(), kRecastExplanation);
}

}  // namespace muster::core

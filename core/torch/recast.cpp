#include "core/torch/recast.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "core/text.h"
#include "core/torch/storage.h"
#include "settings/fail.h"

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
    provider->acquire(source_);
    const auto release = c10::make_scope_exit([&] { provider->release(/*was_written=*/false); });
    return at::empty_strided(source_.sizes(), strides_, source_.options().dtype(dtype_))
        .copy_(source_);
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

}  // namespace

void recast_on_use(const at::Tensor& copy, const at::Tensor& source) {
  // Without a provider any more, it was an empty tensor that has now been given its values.
  if (!provider_of(source) || source.is_inference()) return;
  bind_provider(copy.storage(), std::make_shared<Recast>(copy, source));
  hollow_out(copy.storage(), kRecastExplanation);
}

}  // namespace muster::core

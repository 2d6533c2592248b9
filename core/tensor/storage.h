#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>

// Note [Hollow tensors]
// A hollow tensor keeps its shape, type, device and identity; only its storage has no memory. Views
// of it, and what autograd saved of it, share that storage, so filling the storage fills them all.
// The storage owns a `Provider`, which the interceptor asks for the values before an operator runs.
namespace muster::core {

class OperatorCall;

class Provider {
 public:
  Provider();
  Provider(const Provider&) = delete;
  Provider& operator=(const Provider&) = delete;
  virtual ~Provider();

  /// May end the call itself, and then returns true.
  virtual bool take_over(OperatorCall& /*call*/) { return false; }
  /// Must fill the storage of `tensor`, and keep it filled until `release`.
  virtual void acquire(const at::Tensor& tensor) = 0;
  /// The type in which it may have the values at hand when it has none in their own. If there is
  /// one, autocast's operators use the next two in place of `acquire`, and `release` follows each.
  virtual std::optional<at::ScalarType> half_type() const { return std::nullopt; }
  /// For the operator itself, which fills nothing yet: the operators that it is made of will.
  virtual void reserve(const at::Tensor& tensor) { acquire(tensor); }
  /// For a cast to `half_type`. Returns the values in that type with the same strides, or else
  /// fills `tensor` and returns that.
  virtual at::Tensor acquire_for_cast(const at::Tensor& tensor) {
    acquire(tensor);
    return tensor;
  }
  /// The operator's tensors are all filled, and it is about to run.
  virtual void before_run() {}
  /// It has run. Throws if the values that it was given were not sound.
  virtual void after_run() {}
  virtual void release(bool /*was_written*/) {}

  /// Whether a device map placed the tensor, so that this rank can have all of its values.
  virtual bool is_dispatched() const { return false; }

  /// Whether any provider is alive. If none is, there is nothing to intercept.
  static bool any_alive();
};

/// A tensor whose storage has no memory and no provider yet.
at::Tensor make_hollow(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                       c10::Device device);
/// A tensor with the given layout on an existing storage.
at::Tensor make_view(c10::Storage storage, at::IntArrayRef sizes, at::IntArrayRef strides,
                     std::int64_t offset, at::ScalarType dtype);

/// Frees the storage's memory and gives it a provider. Follow it with `lend` or `hollow_out`.
void bind_provider(const c10::Storage& storage, std::shared_ptr<Provider> provider);
/// Points a bound storage at memory that its provider keeps alive.
void lend(const c10::Storage& storage, void* memory);
/// Takes that memory away. Reading the storage past the dispatcher then throws `explanation`.
void hollow_out(const c10::Storage& storage, const std::string& explanation);
/// Makes the storage an ordinary one that owns `memory`.
void unbind(const c10::Storage& storage, c10::DataPtr memory);
/// Takes the memory out of an ordinary storage that nothing else uses.
c10::DataPtr take_memory(const c10::Storage& storage);
/// Each gets the other's memory and provider. One that becomes hollow needs `hollow_out` for its
/// explanation, unless it has been so before.
void swap_memory(const c10::Storage& first, const c10::Storage& second);

/// Null for an ordinary tensor.
std::shared_ptr<Provider> provider_of(const at::Tensor& tensor);
bool is_dispatched(const at::Tensor& tensor);

/// Counts as an in-place operator on the tensor, for code that wrote to it some other way.
void mark_changed(const at::Tensor& tensor);

/// `is_alias_of` would throw for a hollow storage, because it looks at the memory.
bool is_on(const at::Tensor& tensor, const c10::Storage& storage);

/// Whether the tensor is all of its storage, each element once.
bool fills_its_storage(const at::Tensor& tensor);

}  // namespace muster::core

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <optional>
#include <span>

// Note [Tensors without data]
// LibTorch's `meta` device lacks many operators in C++, and takes other paths through attention and
// autocast than a real one. So these are CPU tensors, and their operators are answered below
// autograd with results of the right layout. All lie on the same untouched pages, which read as
// zeros. Small results that come from real tensors alone, such as ids and masks, are computed.
namespace muster::core {

/// While it lives, this thread's operators make tensors without data.
class DatalessRun {
 public:
  /// Buffers are storages, numbered from 0.
  class Listener {
   public:
    virtual ~Listener() = default;

    virtual void allocated(std::size_t buffer, std::size_t bytes) = 0;
    virtual void freed(std::size_t buffer) = 0;
    /// For any operator but a view, if it has a tensor without data.
    virtual void ran(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments,
                     std::span<const c10::IValue> results) = 0;
  };

  /// `as_gpu`: attention and dropout keep what their kernels on a GPU do.
  DatalessRun(Listener& listener, bool as_gpu);
  DatalessRun(const DatalessRun&) = delete;
  DatalessRun& operator=(const DatalessRun&) = delete;
  ~DatalessRun();

  /// Until the run ends, the storage has neither its values nor its provider. Returns its buffer.
  std::size_t stand_in_for(const c10::Storage& storage);

  /// Empty for a tensor that has data.
  static std::optional<std::size_t> buffer_of(const at::Tensor& tensor);
  static bool stands_for_gpu();

  class State;

 private:
  std::shared_ptr<State> state_;
  std::shared_ptr<void> scope_;
  std::vector<std::pair<c10::Storage, c10::Storage>> swapped_;
};

}  // namespace muster::core

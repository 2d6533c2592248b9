#include "core/tensor/dataless/dataless.h"

#include <ATen/ops/dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <torch/library.h>

#include "base/fail.h"
#include "core/tensor/below_autograd.h"
#include "core/tensor/dataless/blank_pages.h"
#include "core/tensor/dataless/layouts.h"
#include "core/tensor/operator_call.h"
#include "core/tensor/storage.h"

namespace muster::core {
namespace {

/// The most elements of a result that is computed.
constexpr std::int64_t kRealIntegers = std::int64_t{1} << 20;
constexpr std::int64_t kRealFloats = std::int64_t{1} << 12;

thread_local DatalessRun::State* running = nullptr;

struct Buffer {
  std::weak_ptr<DatalessRun::Listener> listener;
  std::size_t index;
  std::shared_ptr<void> pages;
};

void free_buffer(void* context) {
  const std::unique_ptr<Buffer> buffer(static_cast<Buffer*>(context));
  if (const auto listener = buffer->listener.lock()) listener->freed(buffer->index);
}

bool is_small(const ResultLayout& layout) {
  const bool is_float = at::isFloatingType(layout.dtype) || at::isComplexType(layout.dtype);
  return c10::multiply_integers(layout.sizes) <= (is_float ? kRealFloats : kRealIntegers);
}

bool only_changes_views(const c10::OperatorHandle& op) {
  const std::string_view name = op.operator_name().name;
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  return op.hasTag(at::Tag::inplace_view) || std::ranges::any_of(op.schema().returns(), is_view) ||
         name == "aten::_unsafe_view" || name.starts_with("aten::unsafe_split");
}

at::Tensor attend_as_gpu(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double> scale, bool has_groups) {
  return at::compositeimplicitautograd::scaled_dot_product_attention(
      query, key, value, mask, DatalessRun::stands_for_gpu() ? 0 : dropout, is_causal, scale,
      has_groups);
}

at::Tensor drop_as_gpu(const at::Tensor& input, double rate, bool trains) {
  return DatalessRun::stands_for_gpu() && trains && rate > 0 && rate < 1
             ? std::get<0>(at::native_dropout(input, rate, trains))
             : at::compositeimplicitautograd::dropout(input, rate, trains);
}

/// Outside such a run, they do what LibTorch does.
void register_gpu_stand_ins() {
  // Never destroyed: operators may still run while the process exits.
  [[maybe_unused]] static const torch::Library* const registration = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCPU,
                                       __FILE__, __LINE__);
    library->impl("scaled_dot_product_attention", TORCH_FN(attend_as_gpu));
    library->impl("dropout", TORCH_FN(drop_as_gpu));
    return library;
  }();
}

}  // namespace

class DatalessRun::State {
 public:
  State(Listener& listener, bool as_gpu)
      : listener_(&listener, [](Listener* /*unowned*/) {}), as_gpu_(as_gpu) {}

  bool is_as_gpu() const { return as_gpu_; }

  // Indices must stay zeros, whatever a program's own kernel writes to its results.
  c10::Storage allocate(std::size_t bytes, bool is_float) {
    std::shared_ptr<void> pages = (is_float ? floats_ : others_).at_least(bytes);
    void* const start = pages.get();
    listener_->allocated(buffers_, bytes);
    return {c10::Storage::use_byte_size_t(), bytes,
            c10::DataPtr(start, new Buffer{listener_, buffers_++, std::move(pages)}, &free_buffer,
                         c10::kCPU),
            c10::GetAllocator(c10::kCPU), /*resizable=*/true};
  }

  void handle(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack) {
    if (is_composite(op, c10::DispatchKey::CPU)) return op.redispatchBoxed(keys, &stack);
    const c10::impl::ExcludeDispatchKeyGuard plain(kSlicedKey);
    if (only_changes_views(op)) return op.redispatchBoxed(keys, &stack);

    OperatorCall call(op, keys, stack);
    bool has_dataless = false;
    call.for_each_tensor([&](const at::Tensor& tensor, bool /*is_written*/) {
      has_dataless |= buffer_of(tensor).has_value();
    });
    const c10::Stack arguments(call.arguments().begin(), call.arguments().end());
    const bool is_real = !has_dataless && op.schema().is_mutable();
    if (is_real || (!has_dataless && op.schema().returns().empty())) {
      return op.redispatchBoxed(keys, &stack);
    }
    const c10::Stack results = op.schema().is_mutable()
                                   ? skip_writes(op, arguments)
                                   : make_results(op, keys, arguments, has_dataless);
    listener_->ran(op, arguments, results);
    call.answer(results);
  }

 private:
  at::Tensor make(const ResultLayout& layout) {
    const std::size_t bytes = at::detail::computeStorageNbytes(layout.sizes, layout.strides,
                                                               c10::elementSize(layout.dtype));
    return make_view(allocate(bytes, at::isFloatingType(layout.dtype)), layout.sizes,
                     layout.strides, 0, layout.dtype);
  }

  c10::Stack make_all(const ResultLayouts& layouts) {
    const auto* next = layouts.tensors.data();
    return map_tensors(layouts.results,
                       [&](const at::Tensor& /*placeholder*/) { return make(*next++); });
  }

  c10::Stack make_results(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          const c10::Stack& arguments, bool has_dataless) {
    if (op.schema().returns().empty()) return {};  // An assertion.
    const ResultLayouts* known = layouts_.find(op, arguments);
    if (known != nullptr && (has_dataless || !std::ranges::all_of(known->tensors, is_small))) {
      return make_all(*known);
    }
    c10::Stack results = arguments;
    op.redispatchBoxed(keys, &results);
    if (op.operator_name().name.find("empty") != std::string::npos) {
      results.front().toTensor().zero_();  // What is written to it may be skipped.
    }
    const std::optional<ResultLayouts> found = ResultLayouts::of(results);
    if (!found || (!has_dataless && std::ranges::all_of(found->tensors, is_small))) return results;
    layouts_.remember(op, arguments, *found);
    return make_all(*found);
  }

  /// The results of an operator that writes to its arguments are those, as a rule.
  c10::Stack skip_writes(const c10::OperatorHandle& op, const c10::Stack& arguments) {
    const auto& formal = op.schema().arguments();
    const auto is_written = [](const c10::Argument& one) {
      return one.alias_info() != nullptr && one.alias_info()->isWrite();
    };
    const bool is_in_place = std::ranges::all_of(op.schema().returns(), is_written) &&
                             std::ranges::none_of(formal, &c10::Argument::is_out);
    const ResultLayouts* known = is_in_place ? nullptr : layouts_.find(op, arguments);
    c10::Stack results =
        known != nullptr ? make_all(*known) : c10::Stack(op.schema().returns().size());
    for (std::size_t i = 0; i < results.size(); ++i) {
      const c10::Argument& result = op.schema().returns()[i];
      if (!is_written(result) && known == nullptr) {
        fail("cannot tell what {} returns without running it; measure a run instead",
             op.operator_name().name);
      }
      if (!is_written(result)) continue;
      const auto source = std::ranges::find_if(formal, [&](const c10::Argument& one) {
        return is_written(one) && *one.alias_info() == *result.alias_info();
      });
      const c10::IValue& written = arguments[source - formal.begin()];
      if (known != nullptr && written.toTensor().sizes() != results[i].toTensor().sizes()) {
        const at::Tensor& resized = results[i].toTensor();
        written.toTensor().unsafeGetTensorImpl()->set_storage_keep_dtype(resized.storage());
        written.toTensor().unsafeGetTensorImpl()->set_sizes_and_strides(resized.sizes(),
                                                                        resized.strides(), 0);
      }
      results[i] = written;
    }
    return results;
  }

  /// Buffers that outlive the run find it gone.
  std::shared_ptr<Listener> listener_;
  bool as_gpu_;
  std::size_t buffers_ = 0;
  BlankPages floats_;
  BlankPages others_;
  LayoutCache layouts_;
};

DatalessRun::DatalessRun(Listener& listener, bool as_gpu)
    : state_(std::make_shared<State>(listener, as_gpu)) {
  if (running != nullptr) fail("a step that is being planned cannot plan another");
  if (as_gpu) register_gpu_stand_ins();
  scope_ = std::make_shared<BelowAutogradScope>(
      [](const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
        running->handle(op, keys, *stack);
      });
  running = state_.get();
}

DatalessRun::~DatalessRun() {
  running = nullptr;
  state_.reset();
  for (const auto& [own, stand_in] : swapped_) swap_memory(own, stand_in);
}

std::size_t DatalessRun::stand_in_for(const c10::Storage& storage) {
  const c10::Storage stand_in = state_->allocate(storage.nbytes(), /*is_float=*/false);
  const std::size_t index = stand_in.data_ptr().cast_context<Buffer>(&free_buffer)->index;
  swapped_.emplace_back(storage, stand_in);
  swap_memory(storage, stand_in);
  return index;
}

std::optional<std::size_t> DatalessRun::buffer_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const Buffer* buffer =
      storage ? storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<Buffer>(
                    &free_buffer)
              : nullptr;
  return buffer != nullptr && !buffer->listener.expired() ? std::optional(buffer->index)
                                                          : std::nullopt;
}

bool DatalessRun::stands_for_gpu() { return running != nullptr && running->is_as_gpu(); }

}  // namespace muster::core

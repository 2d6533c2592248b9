#include "parallel/context/context_parallel.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "core/layout/operand_check.h"
#include "core/tensor/tensor_keys.h"
#include "parallel/context/attention.h"
#include "parallel/context/row_rules.h"

namespace muster::cp {
namespace {

class SlicingWeights {
 public:
  /// Never destroyed: operators may still run while the process exits.
  static SlicingWeights& get() {
    static auto* const weights = new SlicingWeights;
    return *weights;
  }

  /// Null takes it out.
  void set(const at::Tensor& weight, core::ProcessGroup* ranks) {
    const std::scoped_lock lock(mutex_);
    const c10::DispatchKeySet others = weight.key_set().remove(core::kSequenceKey);
    core::keys_of(weight) = ranks != nullptr ? others.add(core::kSequenceKey) : others;
    groups_.erase(weight.unsafeGetTensorImpl());
    if (ranks != nullptr) groups_.emplace(weight.unsafeGetTensorImpl(), ranks);
  }

  core::ProcessGroup* group_of(const at::Tensor& weight) {
    const std::scoped_lock lock(mutex_);
    const auto found = groups_.find(weight.unsafeGetTensorImpl());
    return found != groups_.end() ? found->second : nullptr;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, core::ProcessGroup*> groups_;
};

/// The same values, in a sliced tensor.
struct KeepOwnPositions : torch::autograd::Function<KeepOwnPositions> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& whole,
                            const core::Slicing& slicing) {
    const core::AxisScope context(core::SliceAxis::kContext);
    const core::LocalOperators local;
    at::Tensor sliced = core::make_sliced(
        core::local_part(whole, slicing, {}).clone(at::MemoryFormat::Contiguous), slicing);
    if (!whole.key_set().has(core::kSlicedKey)) {
      core::spot_check_operand(whole, *core::SlicedStorage::of(sliced));
    }
    core::keys_of(sliced) = sliced.key_set() | (whole.key_set() & core::kPrecisionKeys);
    return sliced;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& incoming) {
    return {core::unsliced(incoming.front(), "all-gathering the gradient of a sequence"), {}};
  }
};

/// See Note [Where a sequence is sliced].
void slice_input(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const bool is_linear = op.operator_name().name != "aten::embedding";
  c10::IValue& given = arguments[is_linear ? 0 : 1];
  const at::Tensor input = given.toTensor();
  const at::Tensor weight = arguments[is_linear ? 1 : 0].toTensor();
  core::ProcessGroup* ranks = SlicingWeights::get().group_of(weight);
  // `torch::nn::Linear` multiplies by the transpose itself.
  if (ranks == nullptr && weight.dim() == 2 && weight.is_view()) {
    ranks = SlicingWeights::get().group_of(at::Tensor(weight._base()));
  }
  const auto sliced = core::SlicedStorage::of(input);
  const bool is_whole_sequence = ranks != nullptr && input.dim() == (is_linear ? 3 : 2) &&
                                 input.layout() == at::kStrided && !input.is_nested() &&
                                 input.numel() > 0 && !core::LocalOperators::are_running() &&
                                 (!sliced || sliced->axis != core::SliceAxis::kContext);
  const auto slicing =
      is_whole_sequence ? sequence_slicing(*ranks, 1, input.size(1)) : std::nullopt;
  if (!slicing) {
    op.redispatchBoxed(
        keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, core::kSequenceKey), stack);
    return;
  }
  given = KeepOwnPositions::apply(input, *slicing);
  op.callBoxed(stack);
}

const torch::Library* install_kernels() {
  install_row_rules();
  install_attention();
  // Never destroyed: operators may still run while the process exits.
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", core::kSequenceKey, __FILE__, __LINE__);
  for (const char* name : {"embedding", "linear", "matmul"}) {
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<&slice_input>());
  }
  return library;
}

}  // namespace

std::shared_ptr<void> slice_sequences_at(const std::vector<at::Tensor>& weights,
                                         core::ProcessGroup& ranks) {
  [[maybe_unused]] static const torch::Library* const registration = install_kernels();
  core::start_spot_checks();
  std::vector<at::Tensor> matrices = weights;
  std::erase_if(matrices, [](const at::Tensor& weight) { return weight.dim() != 2; });
  for (const at::Tensor& matrix : matrices) SlicingWeights::get().set(matrix, &ranks);
  return {nullptr, [matrices](void* /*unused*/) {
            for (const at::Tensor& matrix : matrices) SlicingWeights::get().set(matrix, nullptr);
          }};
}

std::optional<core::Slicing> sequence_slicing(core::ProcessGroup& ranks, std::int64_t dim,
                                              std::int64_t length) {
  if (length < 2 * std::int64_t{ranks.size()}) return std::nullopt;
  return core::Slicing{&ranks, dim, core::Partition::zigzag(length, ranks.size()),
                       core::SliceAxis::kContext};
}

}  // namespace muster::cp

#include "core/autograd/recompute/block_call.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "core/autograd/engine.h"
#include "core/tensor/interceptor.h"
#include "core/tensor/storage.h"
#include "core/text.h"

namespace muster::core {
namespace {

thread_local BlockCall* running_block = nullptr;

/// A share of a result's size by which sums in another order may differ.
constexpr double kRoundingShare = 1e-3;

bool sums_agree(const BlockTrace::Result& first, const BlockTrace::Result& later, double share) {
  if (!first.sum.defined() || !later.sum.defined()) {
    return first.sum.defined() == later.sum.defined();
  }
  const auto norm = first.norm.item<double>();
  const auto agree = [&](double a, double b) {
    if (!std::isfinite(a) || !std::isfinite(b)) return std::isfinite(a) == std::isfinite(b);
    return a == b || std::abs(a - b) <= share * (norm + (share * std::abs(a)));
  };
  // The norm has the result's own type, which may be a coarse one.
  const bool compares_norms = share == 0 || first.norm.element_size() > 2;
  return agree(first.sum.item<double>(), later.sum.item<double>()) &&
         (!compares_norms || agree(norm, later.norm.item<double>()));
}

/// `set_data` is no operator, but asks this one first.
bool is_set_data(const OperatorCall& call) {
  return call.name() == "aten::_has_compatible_shallow_copy_type";
}

bool is_argument(const OperatorCall& call, const at::Tensor& tensor) {
  bool is_found = false;
  call.for_each_tensor([&](const at::Tensor& argument, bool /*is_written*/) {
    is_found |= argument.is_same(tensor);
  });
  return is_found;
}

}  // namespace

SavedValue SavedValue::of(const at::Tensor& saved) {
  return {saved.tensor_data(), saved.is_inference() ? 0 : saved._version()};
}

bool BlockTrace::is_repeated_by(const BlockTrace& later) const {
  if (results.size() != later.results.size() ||
      !std::ranges::equal(saved, later.saved, {}, &Saved::layout, &Saved::layout)) {
    return false;
  }
  if (!std::ranges::equal(saved, later.saved, {}, &Saved::provenance, &Saved::provenance)) {
    // It may have come to the same values another way, as with a cache that has grown since.
    return !std::ranges::equal(results, later.results, {}, &Result::provenance,
                               &Result::provenance) &&
           std::ranges::equal(results, later.results,
                              [](const Result& a, const Result& b) { return sums_agree(a, b, 0); });
  }
  // Operators do not show what came through a raw pointer. Where it costs no wait, values do.
  return std::ranges::equal(results, later.results, [](const Result& a, const Result& b) {
    return a.provenance != b.provenance || !a.sum.defined() || !a.sum.is_cpu() ||
           sums_agree(a, b, kRoundingShare);
  });
}

struct OutsideBlocks::Guards {
  HandlerScope no_handler{nullptr};
  c10::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

OutsideBlocks::OutsideBlocks() : guards_(std::make_unique<Guards>()) {}
OutsideBlocks::~OutsideBlocks() = default;

class BlockCall::Hooks final : public torch::autograd::SavedVariableHooks {
 public:
  explicit Hooks(BlockCall& call) : call_(&call), source_(call.source_) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    BlockCall& call = *std::exchange(call_, nullptr);
    position_ = call.saved_.size();
    value_ = call.saved_.emplace_back(std::make_shared<SavedValue>(SavedValue::of(tensor)));
    call.trace_.saved.push_back(
        {layout_hash(tensor), call.running_ ? *call.running_ : call.trace_.provenance.of(tensor)});
  }

  at::Tensor call_unpack_hook() override {
    const SavedValue value = value_->tensor.defined() ? *value_ : (*source_)(position_);
    if (!value.is_unchanged()) {
      fail(
          "a tensor of shape {} that the gradient of a checkpointed block needs was changed in "
          "place after its use; change a clone of it",
          shape_text(value.tensor.sizes()));
    }
    // A node may ask twice. The engine is about to free these hooks.
    if (!torch::autograd::get_current_graph_task_keep_graph()) *value_ = value;
    return value.tensor;
  }

 private:
  /// Until the tensor is packed, which follows at once.
  BlockCall* call_;
  std::shared_ptr<const SavedValueSource> source_;
  std::size_t position_ = 0;
  std::shared_ptr<SavedValue> value_;
};

BlockCall::BlockCall(BlockTrace& trace, DrawLog& draws, SavedValueSource source,
                     std::function<void(const at::Tensor&)> on_read)
    : trace_(trace),
      outer_(running_block),
      draws_(Draws::recording(draws, outer_ != nullptr ? &outer_->draws_ : nullptr)),
      source_(std::make_shared<const SavedValueSource>(std::move(source))),
      on_read_(std::move(on_read)) {}

BlockCall::BlockCall(BlockTrace& trace, DrawLog& draws, SavedValueSource source,
                     Assignments& assignments)
    : trace_(trace),
      draws_(Draws::replaying(draws)),
      source_(std::make_shared<const SavedValueSource>(std::move(source))),
      on_read_([&assignments](const at::Tensor& tensor) { assignments.note_outside(tensor); }),
      assignments_(&assignments) {}

BlockCall* BlockCall::current() { return running_block; }

bool BlockCall::is_recomputation() const {
  return assignments_ != nullptr || (outer_ != nullptr && outer_->is_recomputation());
}

void BlockCall::run(const std::function<Tensors()>& block, const Tensors& inputs) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    trace_.provenance.note_input(inputs[i], i);
    draws_.note_device(inputs[i].device());
  }
  {
    const auto restore = c10::make_scope_exit(
        [before_it = std::exchange(running_block, this)] { running_block = before_it; });
    const SavedTensorScope hooks([this] { return std::make_unique<Hooks>(*this); });
    const HandlerScope handler([this](OperatorCall& call) { return handle(call); });
    note_results(block());
  }
  for (BlockTrace::Read& read : trace_.reads) read.version = read.counter.current_version();
}

std::unique_ptr<torch::autograd::SavedVariableHooks> BlockCall::save(const at::Tensor& tensor) {
  auto hooks = std::make_unique<Hooks>(*this);
  hooks->call_pack_hook(tensor);
  return hooks;
}

std::vector<SavedValue> BlockCall::take_saved() {
  std::vector<SavedValue> values;
  values.reserve(saved_.size());
  for (const auto& value : saved_) values.push_back(std::exchange(*value, {}));
  return values;
}

bool BlockCall::handle(OperatorCall& call) {
  const auto end = c10::make_scope_exit([&] {
    for (BlockCall* each = this; each != nullptr; each = each->outer_) each->running_.reset();
  });
  for (BlockCall* each = this; each != nullptr; each = each->outer_) each->before(call);
  c10::Stack stack(call.arguments().begin(), call.arguments().end());
  {
    const HandlerScope inner([this](OperatorCall& part) { return draws_.take(part); });
    call.op().callBoxed(stack);
  }
  for (BlockCall* each = this; each != nullptr; each = each->outer_) each->after(call, stack);
  call.answer(std::move(stack));
  return true;
}

void BlockCall::before(const OperatorCall& call) {
  draws_.note_device(device_of(call));
  std::size_t hash =
      call_hash(call, [&](const at::Tensor& tensor) { return trace_.provenance.of(tensor); });
  if (may_draw(call)) hash = c10::hash_combine(hash, ++random_operators_);
  bool is_rebound = is_set_data(call);
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    const bool is_changed = std::exchange(is_rebound, false) || is_written;
    if (!tensor.has_storage() || trace_.provenance.has_made(tensor)) return;
    note_read(tensor);
    if (!is_changed) return;
    const OutsideBlocks own_operators;
    trace_.undo.note(tensor);
  });
  running_ = hash;
}

void BlockCall::note_read(const at::Tensor& tensor) {
  if (tensor.is_nested() || !read_.insert(storage_key(tensor)).second) return;
  on_read_(tensor);
  if (tensor.is_inference()) return;
  trace_.reads.push_back(
      {storage_key(tensor), tensor.sizes().vec(), tensor.unsafeGetTensorImpl()->version_counter()});
}

void BlockCall::after(const OperatorCall& call, const c10::Stack& results) {
  std::size_t hash = running_.value_or(0);
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (is_written) trace_.provenance.note_write(tensor, hash++);
  });
  const auto note = [&](const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor& result = value.toTensor();
    trace_.provenance.note_result(result, hash++);
    if (assignments_ != nullptr) assignments_->note_result(call, result);
    if (!is_argument(call, result) && trace_.provenance.has_made(result)) {
      trace_.made.push_back({WeakTensor(result.getIntrusivePtr()), &call.op().operator_name()});
    }
  };
  for (const c10::IValue& result : results) {
    note(result);
    if (result.isList()) std::ranges::for_each(result.toListRef(), note);
  }
}

void BlockCall::note_results(const Tensors& results) {
  const OutsideBlocks own_operators;
  for (const at::Tensor& result : results) {
    trace_.results.push_back({.provenance = trace_.provenance.of(result)});
    const at::ScalarType dtype = result.scalar_type();
    const bool has_numbers = result.is_floating_point() && !c10::isFloat8Type(dtype) &&
                             result.layout() == at::kStrided && !result.is_nested() &&
                             !result.is_meta() && !provider_of(result);
    if (!has_numbers) continue;
    trace_.results.back().sum = result.sum(dtype == at::kDouble ? dtype : at::kFloat);
    trace_.results.back().norm = result.norm();
  }
}

}  // namespace muster::core

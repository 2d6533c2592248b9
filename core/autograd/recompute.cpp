#include "core/autograd/recompute.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "base/fail.h"
#include "core/autograd/backward_hooks.h"
#include "core/autograd/recompute/block_call.h"
#include "core/tensor/storage.h"
#include "core/text.h"

namespace muster::core {
namespace {

/// What decides the kernels that this thread's operators reach.
class DispatchState {
 public:
  DispatchState() {
    for (std::size_t i = 0; i < autocast_types_.size(); ++i) {
      autocast_types_[i] = at::autocast::get_autocast_dtype(static_cast<c10::DeviceType>(i));
    }
  }

  /// Autocast's cache would keep what is cast meanwhile, so it is off.
  void run(const std::function<void()>& body) const {
    const c10::impl::ForceDispatchKeyGuard keys(keys_);
    const auto restore = c10::make_scope_exit(
        [present = DispatchState(), had_cache = at::autocast::is_autocast_cache_enabled()] {
          present.set_autocast_types();
          at::autocast::set_autocast_cache_enabled(had_cache);
        });
    set_autocast_types();
    at::autocast::set_autocast_cache_enabled(false);
    const c10::AutoGradMode with_graph(true);
    body();
  }

 private:
  void set_autocast_types() const {
    for (std::size_t i = 0; i < autocast_types_.size(); ++i) {
      at::autocast::set_autocast_dtype(static_cast<c10::DeviceType>(i), autocast_types_[i]);
    }
  }

  c10::impl::LocalDispatchKeySet keys_ = c10::impl::tls_local_dispatch_key_set();
  std::array<at::ScalarType, c10::COMPILE_TIME_MAX_DEVICE_TYPES> autocast_types_{};
};

/// An input of a block. It is an activation of the block round it, if there is one.
class KeptInput {
 public:
  KeptInput(const at::Tensor& tensor, BlockCall* outer) {
    if (tensor.requires_grad()) edge_ = torch::autograd::impl::gradient_edge(tensor);
    if (outer != nullptr) {
      hooks_ = outer->save(tensor);
    } else {
      data_ = tensor.variable_data();
    }
  }

  /// What the block stores must lead to the same graph as before. A hook that it registers must
  /// not, and so it gets a node of its own.
  at::Tensor stand_in() const {
    const at::Tensor values = hooks_ ? hooks_->call_unpack_hook() : data_;
    if (!edge_.is_valid()) return values.variable_data();
    const c10::AutoGradMode with_graph(true);
    const at::Tensor joined = torch::autograd::make_variable(values, edge_);
    return joined.layout() == at::kStrided ? joined.alias() : joined;
  }

 private:
  at::Tensor data_;
  std::unique_ptr<torch::autograd::SavedVariableHooks> hooks_;
  torch::autograd::Edge edge_;
};

/// One call of a checkpointed block. The graph of that call owns it.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  void call_first(RecomputedBlock block) {
    again_ = std::move(block.again);
    BlockCall* outer = BlockCall::current();
    keep(block.inputs, block.buffers, outer);
    bool is_exempt = false;
    BlockCall call(first_, draws_, source(/*owns=*/outer == nullptr || !outer->is_recomputation()),
                   [&](const at::Tensor& tensor) {
                     is_exempt = is_exempt || (block.exempts && block.exempts(tensor));
                   });
    call.run(block.first, block.inputs);
    if (!is_exempt) call.take_saved();
    stored_->add(std::exchange(first_.made, {}), number_);
    first_.undo.forget_dead();
    first_.provenance.forget_dead();
  }

 private:
  void keep(const Tensors& inputs, const Tensors& buffers, BlockCall* outer) {
    const OutsideBlocks own_operators;
    for (const at::Tensor& input : inputs) {
      inputs_.emplace_back(input, outer);
      const auto is_it = [&](const at::Tensor& other) { return other.is_same(input); };
      first_positions_.push_back(
          static_cast<std::size_t>(std::ranges::find_if(inputs, is_it) - inputs.begin()));
    }
    for (const at::Tensor& buffer : buffers) {
      if (buffer.defined() && !provider_of(buffer)) first_.undo.note(buffer);
    }
  }

  /// A recomputed graph must not own this: the block may store it, and this owns the block.
  SavedValueSource source(bool owns) {
    return [weak = weak_from_this(),
            owner = owns ? shared_from_this() : nullptr](std::size_t position) {
      if (const auto self = weak.lock()) return self->take(position);
      fail(
          "a backward pass reached a tensor that a checkpointed block stored while an earlier pass "
          "called it again. If the block collects tensors, clear them before each forward pass; to "
          "use one in a second backward pass, give the first retain_graph");
    };
  }

  SavedValue take(std::size_t position) {
    const std::scoped_lock lock(mutex_);
    if (position >= values_.size() || !values_[position].tensor.defined()) recompute();
    return std::exchange(values_.at(position), {});
  }

  void recompute() {
    const OutsideBlocks own_operators;
    values_.clear();
    if (const BlockTrace::Read* changed = find_changed(/*rewinds=*/true)) {
      fail(
          "a tensor of shape {} that a checkpointed block has read was changed, in place or by an "
          "optimizer's step, before the backward pass; change a clone, or call backward() first",
          shape_text(changed->sizes));
    }
    // A block that sets itself up on first use does not do so again, and needs what it wrote then.
    const bool is_repeated =
        call_again(/*rewinds=*/true) ||
        (!first_.undo.is_empty() && find_changed(/*rewinds=*/false) == nullptr &&
         call_again(/*rewinds=*/false));
    if (!is_repeated) {
      fail(
          "a checkpointed block computed something else when the backward pass called it again. "
          "Pass what changes between the two, such as a mask, a counter or a random choice of your "
          "own, as an argument, and call train() or eval() after backward()");
    }
    if (!in_backward_pass()) return;
    // The pass may not need them all.
    torch::autograd::Engine::get_default_engine().queue_callback([weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->drop_values();
    });
  }

  void drop_values() {
    const std::scoped_lock lock(mutex_);
    values_.clear();
  }

  const BlockTrace::Read* find_changed(bool rewinds) const {
    const auto found = std::ranges::find_if(first_.reads, [&](const BlockTrace::Read& read) {
      return read.counter.current_version() != read.version &&
             !(rewinds && first_.undo.covers(read.storage));
    });
    return found != first_.reads.end() ? &*found : nullptr;
  }

  Tensors stand_ins() const {
    Tensors inputs;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const std::size_t earlier = first_positions_[i];
      inputs.push_back(earlier < i ? inputs[earlier] : inputs_[i].stand_in());
    }
    return inputs;
  }

  /// With `rewinds`, the block finds what it changed as the first call did. Returns whether it has
  /// done what that did, and then `values_` has what it saved.
  bool call_again(bool rewinds) {
    const Tensors inputs = stand_ins();
    BlockTrace trace{.provenance = first_.provenance.for_later_call(rewinds)};
    Assignments assignments(*stored_, number_);
    std::vector<SavedValue> values;
    const auto undo = [&] {
      trace.undo.restore_values();
      trace.undo.restore_history();
      assignments.undo(trace.made);
    };
    try {
      if (rewinds) {
        trace.undo.note_all_of(first_.undo);
        first_.undo.restore_values();
      }
      BlockCall call(trace, draws_, source(/*owns=*/false), assignments);
      dispatch_state_.run([&] { call.run([&] { return again_(inputs); }, inputs); });
      values = call.take_saved();
      for (SavedValue& value : values) copy_if_covered(value, trace.undo);
    } catch (...) {
      undo();
      throw;
    }
    undo();
    if (!first_.is_repeated_by(trace)) return false;
    values_ = std::move(values);
    return true;
  }

  /// The gradient needs the values from before the undoing.
  static void copy_if_covered(SavedValue& value, const UndoLog& undo) {
    if (!undo.covers(storage_key(value.tensor))) return;
    const bool was_unchanged = value.is_unchanged();
    value = SavedValue::of(value.tensor.clone());
    if (!was_unchanged) --value.version;
  }

  std::function<Tensors(const Tensors&)> again_;
  std::vector<KeptInput> inputs_;
  /// For each input, where the same tensor is first given.
  std::vector<std::size_t> first_positions_;
  DispatchState dispatch_state_;
  BlockTrace first_;
  DrawLog draws_;
  std::shared_ptr<StoredTensors> stored_ = StoredTensors::of_this_thread();
  StoredTensors::Call number_ = stored_->new_call();
  /// The threads of several devices may ask at once.
  std::recursive_mutex mutex_;
  /// Recomputed, and not yet asked for.
  std::vector<SavedValue> values_;
};

}  // namespace

void call_with_recomputation(RecomputedBlock block) {
  if (!c10::GradMode::is_enabled()) {
    block.first();
    return;
  }
  std::make_shared<Recomputation>()->call_first(std::move(block));
}

}  // namespace muster::core

#include "parallel/pipeline/stage_runner.h"

#include <ATen/ops/ones.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/custom_function.h>

#include <deque>

#include "base/fail.h"
#include "core/autograd/engine.h"
#include "core/text.h"
#include "parallel/pipeline/late_gradients.h"
#include "parallel/pipeline/messages.h"

namespace muster::pp {
namespace {

using Tensors = std::vector<at::Tensor>;

/// Has a tensor that has arrived, and later its gradient.
struct Inlet : torch::CustomClassHolder {
  at::Tensor tensor;
};

/// Makes it the start of a graph. A leaf could not be changed in place.
struct EnterStage : torch::autograd::Function<EnterStage> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& /*anchor*/,
                            const c10::intrusive_ptr<Inlet>& inlet) {
    context->set_materialize_grads(false);
    context->saved_data["inlet"] = c10::IValue::make_capsule(inlet);
    return std::exchange(inlet->tensor, {});
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& incoming) {
    static_cast<Inlet&>(*context->saved_data["inlet"].toCapsule()).tensor = incoming.front();
    return Tensors(2);
  }
};

std::int64_t writes_to(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

/// Among a message's values, it keeps the next stage from taking that input from its own batch.
std::string erased_mark(const std::string& name) { return "\n" + name; }

class StageRunner {
 public:
  StageRunner(const Stages& stages, const Timetable& timetable,
              const std::vector<Microbatch>& microbatches, const Surroundings& surroundings)
      : stages_(stages),
        timetable_(timetable),
        microbatches_(microbatches),
        surroundings_(surroundings),
        results_(microbatches.size()) {}

  std::vector<TensorMap> run() && {
    for (const Instruction& instruction : timetable_.instructions) {
      instruction.kind == Instruction::Kind::kRun ? run_action(instruction.action)
                                                  : pass_message(instruction);
    }
    std::ranges::for_each(sending_, &core::Work::wait);
    return std::move(results_);
  }

 private:
  using Pass = ScheduleAction::Kind;
  /// A stage and a micro-batch.
  using Place = std::pair<int, int>;

  /// What a forward pass leaves for the backward one.
  struct Held {
    std::map<std::string, c10::intrusive_ptr<Inlet>> inlets;
    TensorMap outputs;
  };

  bool is_last(int stage) const { return stage + 1 == stages_.count(); }

  void run_action(const ScheduleAction& action) {
    const Place place(action.stage, action.microbatch);
    const bool has_message = action.kind == Pass::kForward
                                 ? action.stage > 0
                                 : action.kind == Pass::kBackward && !is_last(action.stage);
    Message message;
    if (has_message) message = std::move(inbox_.extract(place).mapped());
    TensorMap arrived = message.take();
    const core::Traced drawn(core::Activity::kStage,
                             fmt::format("{}{} stage {}", "FBW"[static_cast<int>(action.kind)],
                                         action.microbatch, action.stage));
    if (action.kind == Pass::kForward) {
      surroundings_.around_forward(action, [&] { forward(place, message, std::move(arrived)); });
    } else {
      const core::Traced traced(core::Activity::kBackward, "backward");
      action.kind == Pass::kBackward ? backward(place, arrived) : add_weights_gradients(place);
    }
    surroundings_.after_action();
  }

  void pass_message(const Instruction& instruction) {
    const auto [pass, source, microbatch] = instruction.action;
    const int destination = instruction.destination();
    core::ProcessGroup& ranks = *stages_.ranks;
    const std::string tag = fmt::format(
        "passing the {} of micro-batch {} from stage {} on rank {} to stage {} on rank {}",
        pass == Pass::kForward ? "activations" : "gradients", microbatch, source,
        ranks.members().ranks[source % ranks.size()], destination,
        ranks.members().ranks[destination % ranks.size()]);
    if (instruction.kind == Instruction::Kind::kReceive) {
      inbox_[{destination, microbatch}] =
          receive_message(ranks, source % ranks.size(), tag, *stages_.context);
      return;
    }
    sending_.push_back(
        std::exchange(outbox_, std::nullopt).value().send(ranks, destination % ranks.size(), tag));
    // Their buffers must not add up.
    for (; sending_.size() > 2; sending_.pop_front()) sending_.front().wait();
  }

  /// Returns the values that later stages do not have as inputs.
  TensorMap run_layers(Place place, const Message& message, TensorMap values) const {
    const TensorMap& inputs = microbatches_[place.second].inputs;
    // Each tensor that is watched, with how often it has been written.
    std::map<std::string, std::pair<at::Tensor, std::int64_t>> before;
    for (const auto& [name, tensor] : inputs) {
      if (values.erase(erased_mark(name)) > 0) continue;
      if (values.emplace(name, tensor).second) before[name] = {tensor, writes_to(tensor)};
    }
    for (const std::string& name : message.aliased) {
      before[name] = {values.at(name), writes_to(values.at(name))};
    }
    for (std::size_t i = stages_.cuts[place.first]; i < stages_.cuts[place.first + 1]; ++i) {
      stages_.layers->list[i].run(values);
    }
    for (const auto& [name, tensor] : inputs) {
      if (!values.contains(name) && !is_last(place.first)) values[erased_mark(name)] = at::ones({});
    }
    for (const auto& [name, watched] : before) {
      const bool is_unchanged = writes_to(watched.first) == watched.second;
      if (!message.aliased.contains(name)) {
        const auto found = values.find(name);
        if (is_unchanged && found != values.end() && found->second.is_same(watched.first)) {
          values.erase(found);
        }
      } else if (!is_unchanged) {
        fail(
            "stage {} changes '{}' in place, which shared its memory with another value on the "
            "stage before; change a clone, or cut the pipeline elsewhere",
            place.first, name);
      }
    }
    return values;
  }

  void forward(Place place, const Message& message, TensorMap arrived) {
    const bool trains = c10::GradMode::is_enabled();
    Held held;
    for (const std::string& name : message.differentiable) {
      if (!trains) break;
      const auto& inlet = held.inlets[name] = c10::make_intrusive<Inlet>();
      inlet->tensor = std::move(arrived.at(name));
      arrived[name] = EnterStage::apply(anchor_, inlet);
    }
    TensorMap values = run_layers(place, message, std::move(arrived));
    if (!is_last(place.first)) {
      outbox_.emplace(values, *stages_.ranks);
    } else if (trains) {
      values = {{"loss", loss_in(values)}};
      results_[place.second] = {{"loss", values.at("loss").detach()}};
    } else {
      results_[place.second] = values;
    }
    if (!trains) return;
    std::erase_if(values, [](const auto& entry) { return !entry.second.requires_grad(); });
    held.outputs = std::move(values);
    held_[place] = std::move(held);
  }

  static at::Tensor loss_in(const TensorMap& values) {
    const auto loss = values.find("loss");
    if (loss == values.end() || !loss->second.defined() || loss->second.numel() != 1) {
      fail("step() needs the pipeline's last layer to leave one number called 'loss'");
    }
    if (!loss->second.requires_grad()) {
      fail("the pipeline's loss depends on no trainable parameter");
    }
    return loss->second.reshape({});
  }

  void run_backward(const Tensors& roots, const Tensors& gradients, double factor) const {
    if (roots.empty()) return;
    core::take_backward(roots, gradients, [&](const core::BackwardCall& call) {
      for (const at::Tensor& leaf : call.leaves) {
        if (leaf.is_same(anchor_) || stages_.own.contains(leaf.unsafeGetTensorImpl())) continue;
        fail(
            "a layer trains a tensor of shape {} that is no parameter of its stage; register it in "
            "the pipeline's model and list it in the layer's tensors, or detach it",
            core::shape_text(leaf.sizes()));
      }
      call.run(factor);
    });
  }

  void backward(Place place, const TensorMap& arrived) {
    const Held held = std::move(held_.extract(place).mapped());
    const bool has_loss = is_last(place.first);
    Tensors roots;
    Tensors gradients;
    for (const auto& [name, output] : held.outputs) {
      if (!has_loss && !arrived.contains(name)) continue;
      roots.push_back(output);
      gradients.push_back(has_loss ? at::ones({}, output.options()) : arrived.at(name));
    }
    if (timetable_.splits_backward) late_.emplace(place, roots);
    run_backward(roots, gradients, has_loss ? microbatches_[place.second].factor : 1);
    if (place.first == 0) return;
    TensorMap found;
    for (const auto& [name, inlet] : held.inlets) {
      if (inlet->tensor.defined()) found[name] = std::exchange(inlet->tensor, {});
    }
    outbox_.emplace(found, *stages_.ranks);
  }

  void add_weights_gradients(Place place) {
    const Tensors roots = late_.extract(place).mapped().take_roots();
    if (!roots.empty()) {
      run_backward(roots, Tensors(roots.size(), at::ones({}, roots.front().options())), 1);
    }
  }

  const Stages& stages_;
  const Timetable& timetable_;
  const std::vector<Microbatch>& microbatches_;
  const Surroundings& surroundings_;
  /// What makes the tensors that arrive need a gradient.
  at::Tensor anchor_ =
      at::ones({}, at::device(stages_.ranks->device())).requires_grad_(c10::GradMode::is_enabled());
  /// By the place that they are for. That has at most one at a time.
  std::map<Place, Message> inbox_;
  /// From the last action.
  std::optional<PackedMessage> outbox_;
  std::deque<core::Work> sending_;
  std::map<Place, Held> held_;
  std::map<Place, LateGradients> late_;
  std::vector<TensorMap> results_;
};

}  // namespace

std::vector<TensorMap> run_stages(const Stages& stages, const Timetable& timetable,
                                  const std::vector<Microbatch>& microbatches,
                                  const Surroundings& surroundings) {
  return StageRunner(stages, timetable, microbatches, surroundings).run();
}

TensorMap share_results(const Stages& stages, const TensorMap& values) {
  core::ProcessGroup& ranks = *stages.ranks;
  const int last = ranks.size() - 1;
  const std::string tag = fmt::format("waiting for stage {}'s results", stages.count() - 1);
  if (last == 0) return values;
  if (ranks.rank() < last) return receive_message(ranks, last, tag, *stages.context).take();
  const PackedMessage message(values, ranks);
  // The first stage has the next batch to start.
  for (int rank = 0; rank < last; ++rank) message.send(ranks, rank, tag).wait();
  return values;
}

}  // namespace muster::pp

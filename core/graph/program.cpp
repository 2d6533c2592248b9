#include "core/graph/program.h"

#include "base/fail.h"
#include "core/graph/fusion.h"
#include "core/graph/graph_reader.h"
#include "core/graph/loss_kind.h"
#include "core/graph/modes.h"
#include "core/graph/passes.h"
#include "core/model/blocks.h"
#include "core/text.h"

namespace muster::core::graph {

Program::Program(Archive& archive, const ExportedOptions& options)
    : is_decomposed_(
          std::ranges::count(read_array(archive.program().at("verifiers")), "TRAINING") == 0) {
  const Json& graph = archive.program().at("graph_module").at("graph");
  GraphReader reader(home_device(graph), options.trusted_namespaces);
  whole_ = reader.read(graph);
  calls_ = reader.take_calls();
  lost_backward_ = find_lost_backward(graph);
}

std::string Program::class_name() const {
  const auto root = std::ranges::find(calls_, "", &ModuleCall::path);
  return root != calls_.end() ? root->class_name : "ExportedModule";
}

void Program::attach(torch::nn::Module& root, Archive& archive, const ExportedOptions& options) {
  const Json& module = archive.program().at("graph_module");
  state_.emplace(root, archive, whole_, calls_);
  apply_mutations(module);
  signature_.emplace(archive.program(), user_inputs(module), whole_.outputs.size());

  if (options.dropout) set_dropout(whole_, *options.dropout);
  const ExportedModes modes =
      unbake_modes(whole_, calls_, state_->batch_counters(), options.keep_noise);
  root.train(modes.is_training);
  for (const std::size_t place : modes.exceptions) state_->modules()[place]->eval();

  const auto tensor = std::ranges::find_if(whole_.outputs, [&](const Operand& output) {
    return output.kind == Operand::Kind::kValue && whole_.values[output.slot].is_tensor;
  });
  if (tensor != whole_.outputs.end()) {
    first_ = whole_;
    first_->outputs = {*tensor};
    first_is_sum_ = options.loss_is_sum ? options.loss_is_sum : is_sum_over_rows(*first_);
    add_label_count(*first_);
    indivisible_ = why_indivisible(*first_, first_is_sum_.value_or(false));
    optimise(*first_, options);
  }
  optimise(whole_, options);
}

std::vector<const Json*> Program::user_inputs(const Json& module) const {
  const Json::array_t& all = read_array(module.at("graph").at("inputs"));
  if (all.size() != whole_.inputs) fail("its graph takes a list");
  std::vector<const Json*> inputs;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!whole_.values[i].is_state) inputs.push_back(&all[i]);
  }
  return inputs;
}

// A graph that was made functional returns the new values of what the model changes in place.
void Program::apply_mutations(const Json& module) {
  const Json::array_t& specs = read_array(module.at("signature").at("output_specs"));
  const Json::array_t& inputs = read_array(module.at("graph").at("inputs"));
  const std::vector<Operand> outputs = std::exchange(whole_.outputs, {});
  if (specs.size() != outputs.size()) fail("its signature does not fit its graph");
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const auto [field, inner] = read_union(specs[i]);
    if (field == "user_output" || field == "loss_output") {
      whole_.outputs.push_back(outputs[i]);
      continue;
    }
    if (!field.ends_with("_mutation")) {
      fail("it has a result of the kind '{:.60}'; export the forward pass alone", field);
    }
    const Json& name = inner.at(field.substr(0, field.rfind('_')) + "_name");
    Node assign{.kind = Node::Kind::kAssign, .name = "an assignment"};
    Slot target = state_->slot_of(read_string(name));
    if (field == "user_input_mutation") {
      const Json argument = {{"as_tensor", {{"name", name}}}};
      target = static_cast<Slot>(std::ranges::find(inputs, argument) - inputs.begin());
    } else if (target != kNoSlot) {
      assign.calls = {calls_.size()};
      calls_.push_back({read_string(name), "buffer", state_->module_of(target)});
    }
    if (target == kNoSlot || std::cmp_greater_equal(target, whole_.inputs)) {
      fail("it changes '{:.200}', which it does not have", read_string(name));
    }
    assign.operands = {Operand::value(target), outputs[i]};
    whole_.nodes.push_back(std::move(assign));
  }
}

void Program::optimise(Graph& graph, const ExportedOptions& options) const {
  for_each_graph(graph, [&](Graph& one) {
    prune(one);
    fuse_gelu(one);
    if (options.fuse_loss) fuse_losses(one);
    prune(one);
  });
  const ClassNames blocks = repeated_blocks(ModuleTree(*state_->modules().front()));
  outline_calls(graph, Node::Kind::kBlock,
                [&](std::size_t call) { return blocks.contains(calls_[call].class_name); });
  for_each_graph(graph, find_last_uses);
}

Values Program::all_results(Values inputs, Context::Checkpoint checkpoint) const {
  return run(whole_, std::move(inputs), std::move(checkpoint));
}

Values Program::first_result(Values inputs, Context::Checkpoint checkpoint) const {
  if (!first_) fail("the exported model returns no tensor");
  return run(*first_, std::move(inputs), std::move(checkpoint));
}

void Program::require_evaluable() const {
  if (first_) graph::require_evaluable(*first_, calls_);
}

void Program::require_right_gradients() const {
  if (is_decomposed_) {
    fail(
        "the model went through run_decompositions(), which drops no_grad and detach, so its "
        "gradients could be wrong; to train it, save the result of torch.export.export as it is");
  }
  if (!lost_backward_.wrong.empty()) {
    fail(
        "the export has lost the backward of an autograd.Function ({}), so its gradients would be "
        "wrong; write it with detach, as in x + (x.round() - x).detach(), and export it with "
        "strict=False",
        lost_backward_.wrong);
  }
  if (lost_backward_.unknown.empty()) return;
  std::call_once(warning_, [&] {
    warn(fmt::format(
        "an export has no backward for an autograd.Function ({}), so the derivative of its forward "
        "is used; export.py checks that the two agree",
        lost_backward_.unknown));
  });
}

Values Program::run(const Graph& graph, Values inputs, Context::Checkpoint checkpoint) const {
  Values values = state_->values();
  std::ranges::move(inputs, std::back_inserter(values));
  const auto takes_gradient = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().requires_grad();
  };
  if (c10::GradMode::is_enabled() && std::ranges::any_of(values, takes_gradient)) {
    require_right_gradients();
  }
  const auto tensor = std::ranges::find_if(values, &c10::IValue::isTensor);
  const c10::Device device = tensor != values.end() ? tensor->toTensor().device() : c10::kCPU;
  state_->add_constants(values, device);
  return run_graph(graph, std::move(values), context_on(device, std::move(checkpoint)));
}

std::shared_ptr<const Context> Program::context_on(c10::Device device,
                                                   Context::Checkpoint checkpoint) const {
  std::vector<bool> is_training;
  for (const torch::nn::Module* module : state_->modules()) {
    is_training.push_back(module->is_training());
  }
  return std::make_shared<const Context>(Context{
      {shared_from_this(), &calls_}, device, std::move(is_training), std::move(checkpoint)});
}

}  // namespace muster::core::graph

#include "core/graph/graph_reader.h"

#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "core/graph/operators.h"
#include "core/model/module_tree.h"

namespace muster::core::graph {
namespace {

/// The field that a list's elements would have by themselves. Empty: they are unions.
const std::map<std::string, std::string> kElementFields = {{"as_tensors", "as_tensor"},
                                                           {"as_ints", "as_int"},
                                                           {"as_floats", "as_float"},
                                                           {"as_bools", "as_bool"},
                                                           {"as_strings", "as_string"},
                                                           {"as_int_lists", "as_ints"},
                                                           {"as_float_lists", "as_floats"},
                                                           {"as_nested_tensors", "as_tensors"},
                                                           {"as_sym_ints", ""},
                                                           {"as_sym_floats", ""},
                                                           {"as_sym_bools", ""},
                                                           {"as_optional_tensors", ""}};

bool wraps_a_union(const std::string& field) {
  return field == "as_sym_int" || field == "as_sym_float" || field == "as_sym_bool" ||
         field == "as_optional_tensor";
}

/// A model that loops over `self.layers[:n]` has `layers.slice(None, n, None)._modules.0`.
std::string registered_path(const std::string& path) {
  std::string plain;
  for (const std::string& name : split(path, '.')) {
    if (name.starts_with("slice(") || name == "_modules") continue;
    plain += plain.empty() ? name : "." + name;
  }
  return plain;
}

/// Only `aten::batch_norm` checks that. Those below it would read through a null pointer.
void require_statistics(Node& node) {
  if (node.name.find("batch_norm") == std::string::npos || node.name == "aten::batch_norm") return;
  const Operand* training = node.operand("training");
  const auto lacks = [&](const char* name) {
    return node.operand(name) == nullptr || node.operand(name)->is_none();
  };
  if (training != nullptr && training->constant != true &&
      (lacks("running_mean") || lacks("running_var"))) {
    fail("{} evaluates without running statistics", node.name);
  }
}

}  // namespace

/// The graph that is being read, with the names of its values.
struct GraphReader::Scope {
  const Json& tensors;
  Graph graph{};
  std::unordered_map<std::string, Slot> slots{};

  /// Gives a slot to each value that an `Argument` names.
  void define(const std::string& field, const Json& json, std::vector<Slot>& defined) {
    if (const auto list = kElementFields.find(field); list != kElementFields.end()) {
      for (const Json& element : read_array(json)) {
        define(list->second.empty() ? "as_optional_tensor" : list->second, element, defined);
      }
    } else if (wraps_a_union(field)) {
      const auto [inner_field, inner] = read_union(json);
      define(inner_field, inner, defined);
    } else if (field == "as_tensor") {
      const std::string& name = read_string(json.at("name"));
      defined.push_back(slots[name] = graph.add_value(read_tensor_info(tensors.at(name))));
    } else if (field == "as_name") {
      defined.push_back(slots[read_string(json)] = graph.add_value({}));
    } else {
      defined.push_back(graph.add_value({}));
    }
  }

  std::vector<Slot> define_all(const Json& arguments) {
    std::vector<Slot> defined;
    for (const Json& argument : read_array(arguments)) {
      const auto [field, json] = read_union(argument);
      define(field, json, defined);
    }
    return defined;
  }

  Operand find(const std::string& name) const {
    const auto found = slots.find(name);
    if (found == slots.end()) fail("the value '{:.200}' is used before it is computed", name);
    return Operand::value(found->second);
  }
};

Graph GraphReader::read(const Json& json, const Calls& outer) {
  Scope scope{json.at("tensor_values")};
  scope.graph.inputs = scope.define_all(json.at("inputs")).size();
  for (const Json& entry : read_array(json.at("nodes"))) {
    const std::string& target = read_string(entry.at("target"));
    // It would refuse the types of mixed precision, and the rank's device.
    if (target == "torch.ops.aten._assert_tensor_metadata.default") continue;
    Calls calls = read_calls(entry.at("metadata"));
    if (calls.empty()) calls = outer;
    const Json& inputs = entry.at("inputs");
    constexpr std::string_view kHigherOrder = "torch.ops.higher_order.";
    constexpr std::string_view kOperators = "torch.ops.";
    Node node{.kind = Node::Kind::kArithmetic, .name = target};
    if (target.starts_with(kHigherOrder)) {
      node = read_higher_order(target.substr(kHigherOrder.size()), inputs, scope, calls);
    } else if (target == "torch.ops.transformers.grouped_mm_fallback.default") {
      node.kind = Node::Kind::kGroupedProduct;
      for (std::size_t i = 0; i < 3; ++i) {
        node.operands.push_back(read_operand(inputs.at(i).at("arg"), scope));
      }
    } else if (target.starts_with(kOperators)) {
      node = read_operator(target.substr(kOperators.size()), inputs, scope);
    } else {
      node.arithmetic = find_arithmetic(target, inputs.size());
      if (node.arithmetic == nullptr) fail("it calls '{:.200}', which is no operator", target);
      for (const Json& input : read_array(inputs)) {
        node.operands.push_back(read_operand(input.at("arg"), scope));
      }
    }
    node.calls = std::move(calls);
    node.results = scope.define_all(entry.at("outputs"));
    if (node.op && node.op->schema().returns().empty()) node.results.clear();
    require_statistics(node);
    scope.graph.nodes.push_back(std::move(node));
  }
  for (const Json& output : read_array(json.at("outputs"))) {
    scope.graph.outputs.push_back(read_operand(output, scope));
  }
  return std::move(scope.graph);
}

Operand GraphReader::read_operand(const Json& json, const Scope& scope) const {
  const auto [field, inner] = read_union(json);
  return read_field(field, inner, scope);
}

Operand GraphReader::read_field(const std::string& field, const Json& json,
                                const Scope& scope) const {
  if (field.empty() || wraps_a_union(field)) return read_operand(json, scope);
  if (field == "as_tensor") return scope.find(read_string(json.at("name")));
  if (field == "as_name") return scope.find(read_string(json));
  if (field == "as_device") {
    // A model on a GPU may compute something on the CPU on purpose.
    if (json.at("type") == "cpu" && home_ != "cpu") return {.constant = c10::Device(c10::kCPU)};
    return {.kind = Operand::Kind::kDevice};
  }
  if (const auto list = kElementFields.find(field); list != kElementFields.end()) {
    Operand operand{.kind = Operand::Kind::kList};
    for (const Json& element : read_array(json)) {
      operand.elements.push_back(read_field(list->second, element, scope));
    }
    return operand;
  }
  if (const auto constant = read_constant(field, json)) return {.constant = *constant};
  fail("it has an argument of the kind '{:.60}'; export the model with tensors and numbers alone",
       field);
}

Node GraphReader::read_operator(std::string name, const Json& inputs, const Scope& scope) const {
  if (const std::size_t dot = name.find('.'); dot != std::string::npos) name.replace(dot, 1, "::");
  if (name.ends_with(".default")) name.erase(name.rfind('.'));
  Node node{.name = name, .op = find_operator(name, trusted_)};
  std::map<std::string, const Json*> given;
  for (const Json& input : read_array(inputs)) {
    given[read_string(input.at("name"))] = &input.at("arg");
  }
  for (const c10::Argument& argument : node.op->schema().arguments()) {
    const auto found = given.extract(argument.name());
    if (found.empty() && !argument.default_value()) {
      fail("{} is called without its argument '{}'", name, argument.name());
    }
    node.operands.push_back(found.empty() ? Operand{.constant = *argument.default_value()}
                                          : read_operand(*found.mapped(), scope));
    fit_to_argument(node.operands.back(), argument);
  }
  if (!given.empty()) {
    fail(
        "this LibTorch's {} has no argument '{:.60}'; export the model with the PyTorch of the "
        "same version",
        name, given.begin()->first);
  }
  return node;
}

Node GraphReader::read_higher_order(const std::string& name, const Json& inputs, const Scope& scope,
                                    const Calls& calls) {
  struct Form {
    Node::Kind kind;
    std::size_t settings;
    std::size_t graphs;
  };
  static const std::map<std::string, Form> forms = {
      {"wrap_with_set_grad_enabled", {Node::Kind::kGradMode, 1, 1}},
      {"wrap_with_autocast", {Node::Kind::kAutocast, 4, 1}},
      {"cond", {Node::Kind::kCond, 1, 2}}};
  const auto found = forms.find(name);
  if (found == forms.end()) {
    fail("it uses '{:.60}'; of the higher-order operators, cond, autocast and no_grad can be run",
         name);
  }
  const Form& form = found->second;
  Node node{.kind = form.kind, .name = name};
  for (const Json& input : read_array(inputs)) {
    const Json& argument = input.at("arg");
    if (argument.contains("as_graph")) {
      node.graphs.push_back(read(argument.at("as_graph").at("graph"), calls));
    } else if (Operand operand = read_operand(argument, scope);
               operand.kind == Operand::Kind::kList) {
      std::ranges::move(operand.elements, std::back_inserter(node.operands));
    } else {
      node.operands.push_back(std::move(operand));
    }
  }
  const auto fits = [&](const Graph& inner) {
    return form.settings + inner.inputs == node.operands.size();
  };
  if (node.graphs.size() != form.graphs || !std::ranges::all_of(node.graphs, fits)) {
    fail("the graphs of a {} do not fit its operands", name);
  }
  if (form.kind == Node::Kind::kAutocast) {
    // The kind of device follows the rank's, and nothing is cached.
    node.operands.erase(node.operands.begin() + 3);
    node.operands.erase(node.operands.begin());
  }
  return node;
}

GraphReader::Calls GraphReader::read_calls(const Json& metadata) {
  Calls calls;
  // Each is `key,path,class`, and the key tells apart the calls of one module.
  for (const std::string& entry : split(metadata.value("nn_module_stack", ""), ';')) {
    const std::size_t last = entry.rfind(',');
    if (last == std::string::npos || entry.starts_with("_empty_nn_module_stack")) continue;
    const auto [place, is_new] = call_places_.emplace(entry, calls_.size());
    calls.push_back(place->second);
    if (!is_new) continue;
    // Commas in a key or a path stand between brackets, and before a space.
    std::size_t first = entry.find(',');
    while (first < last && entry[first + 1] == ' ') first = entry.find(',', first + 1);
    calls_.push_back(
        {registered_path(first < last ? entry.substr(first + 1, last - first - 1) : ""),
         plain_class_name(entry.substr(last + 1))});
  }
  return calls;
}

}  // namespace muster::core::graph

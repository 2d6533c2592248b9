#include "core/graph/functions.h"

#include <algorithm>
#include <map>

#include "base/text.h"

namespace muster::core::graph {
namespace {

/// A call of a Function, by what the graph does in it.
struct FunctionCall {
  std::string place;
  bool computes = false;
  bool stops_gradient = false;
};

std::size_t occurrences(const std::string& text, std::string_view part) {
  std::size_t count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

void find_function_calls(const Json& graph, std::map<std::string, FunctionCall>& calls) {
  static const std::vector<std::string> steps = {"*.round*",     "*.floor*",    "*.ceil*",
                                                 "*.trunc*",     "*.sign*",     "*.sgn*",
                                                 "*.heaviside*", "*.bernoulli*"};
  static const std::vector<std::string> copies = {
      "*.view*",        "*.clone.*", "*.alias.*", "*.detach.*", "*.to.*",      "*.type_as.*",
      "*.contiguous.*", "*.g[te].*", "*.l[te].*", "*._assert*", "*.sym_size.*"};
  for (const Json& node : read_array(graph.at("nodes"))) {
    for (const Json& input : read_array(node.at("inputs"))) {
      const Json& argument = input.at("arg");
      if (argument.contains("as_graph")) {
        find_function_calls(argument.at("as_graph").at("graph"), calls);
      }
    }
    const Json& metadata = node.at("metadata");
    const std::string trace = metadata.value("stack_trace", "");
    const std::size_t last = trace.rfind("File \"");
    if (last == std::string::npos) continue;
    // A strict export names it, and has put it under no_grad. In any other, it is a `forward` that
    // is no module's, and that the source does not call by that name.
    const bool is_named =
        occurrences(metadata.value("source_fn_stack", ""), "autograd.Function") > 0;
    const std::size_t modules = occurrences(metadata.value("nn_module_stack", ""), ";") + 1;
    const std::size_t direct_calls =
        trace.find(".apply(") == std::string::npos ? occurrences(trace, ".forward(") : 0;
    const bool is_extra = !metadata.contains("from_node") &&
                          occurrences(trace, ", in forward\n") > modules + direct_calls;
    if (!is_named && !is_extra) continue;
    FunctionCall& call = calls[trace.substr(0, last)];
    call.place = trace.substr(last, std::min<std::size_t>(trace.find(", in ", last) - last, 300));
    const std::string& target = read_string(node.at("target"));
    call.computes |= !matches_any(copies, target);
    call.stops_gradient |= is_named || matches_any(steps, target);
  }
}

}  // namespace

LostBackward find_lost_backward(const Json& graph) {
  std::map<std::string, FunctionCall> calls;
  find_function_calls(graph, calls);
  LostBackward lost;
  for (const auto& [callers, call] : calls) {
    (call.computes && !call.stops_gradient ? lost.unknown : lost.wrong) = call.place;
  }
  return lost;
}

}  // namespace muster::core::graph

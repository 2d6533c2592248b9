#pragma once

#include <map>

#include "core/graph/schema.h"

namespace muster::core::graph {

/// Turns the JSON of a graph, with those in it, into a `Graph`.
class GraphReader {
 public:
  /// `home` is the kind of device that the model was exported on, as in `cuda`.
  GraphReader(std::string home, std::vector<std::string> trusted_namespaces)
      : home_(std::move(home)), trusted_(std::move(trusted_namespaces)) {}

  Graph read(const Json& json) { return read(json, {}); }
  /// What the nodes' `calls` refer to. None has its `module` yet.
  std::vector<ModuleCall> take_calls() { return std::move(calls_); }

 private:
  struct Scope;
  using Calls = std::vector<std::size_t>;

  Graph read(const Json& json, const Calls& outer);
  Operand read_operand(const Json& json, const Scope& scope) const;
  Operand read_field(const std::string& field, const Json& json, const Scope& scope) const;
  Node read_operator(std::string name, const Json& inputs, const Scope& scope) const;
  Node read_higher_order(const std::string& name, const Json& inputs, const Scope& scope,
                         const Calls& calls);
  Calls read_calls(const Json& metadata);

  std::string home_;
  std::vector<std::string> trusted_;
  std::vector<ModuleCall> calls_;
  std::map<std::string, std::size_t> call_places_;
};

}  // namespace muster::core::graph

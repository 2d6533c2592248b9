#pragma once

#include <ATen/core/ivalue.h>

#include <nlohmann/json.hpp>

#include "core/graph/graph.h"

// The small values of torch.export's JSON. Each function throws if it is given another.
namespace muster::core::graph {

using Json = nlohmann::json;

inline constexpr std::int64_t kSchemaMajor = 8;
inline constexpr std::int64_t kSchemaMinor = 20;

std::int64_t read_integer(const Json& json);
const std::string& read_string(const Json& json);
const Json::array_t& read_array(const Json& json);
c10::ScalarType read_dtype(const Json& json);
/// The name of a union's one field, and its value.
std::pair<const std::string&, const Json&> read_union(const Json& json);
/// An `Argument` that is one number, string or enumerator, or None. Empty for any other.
std::optional<c10::IValue> read_constant(const std::string& field, const Json& json);
/// A list of `SymInt`, with -1 for each that is an expression.
std::vector<std::int64_t> read_sizes(const Json& json);
/// A `TensorMeta`.
ValueInfo read_tensor_info(const Json& json);

}  // namespace muster::core::graph

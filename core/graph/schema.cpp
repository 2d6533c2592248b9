#include "core/graph/schema.h"

#include <limits>
#include <map>

#include "base/fail.h"
#include "core/io/stored_tensor.h"

namespace muster::core::graph {
namespace {

/// JSON has no numbers for the three that are written as strings.
double read_real(const Json& json) {
  using Limits = std::numeric_limits<double>;
  if (json == "NaN") return Limits::quiet_NaN();
  if (json == "Infinity") return Limits::infinity();
  return json == "-Infinity" ? -Limits::infinity() : json.get<double>();
}

template <typename Value>
Value read_enumerator(const char* kind, const std::map<std::int64_t, Value>& values,
                      const Json& json) {
  const auto found = values.find(read_integer(json));
  if (found == values.end()) fail("it has the {} {}, which is not supported", kind, json.dump());
  return found->second;
}

}  // namespace

std::int64_t read_integer(const Json& json) {
  if (!json.is_number_integer()) fail("it has a {} in place of a whole number", json.type_name());
  return json.get<std::int64_t>();
}

const std::string& read_string(const Json& json) { return json.get_ref<const std::string&>(); }

const Json::array_t& read_array(const Json& json) { return json.get_ref<const Json::array_t&>(); }

c10::ScalarType read_dtype(const Json& json) {
  using enum c10::ScalarType;
  static const std::map<std::int64_t, c10::ScalarType> types = {{1, Byte},
                                                                {2, Char},
                                                                {3, Short},
                                                                {4, Int},
                                                                {5, Long},
                                                                {6, Half},
                                                                {7, Float},
                                                                {8, Double},
                                                                {9, ComplexHalf},
                                                                {10, ComplexFloat},
                                                                {11, ComplexDouble},
                                                                {12, Bool},
                                                                {13, BFloat16},
                                                                {28, UInt16},
                                                                {29, Float8_e4m3fn},
                                                                {30, Float8_e5m2},
                                                                {31, Float8_e4m3fnuz},
                                                                {32, Float8_e5m2fnuz},
                                                                {33, Float8_e8m0fnu},
                                                                {34, UInt32},
                                                                {35, UInt64}};
  return read_enumerator("type", types, json);
}

std::pair<const std::string&, const Json&> read_union(const Json& json) {
  const auto& fields = json.get_ref<const Json::object_t&>();
  if (fields.size() != 1) fail("a union has {} fields", fields.size());
  return {fields.begin()->first, fields.begin()->second};
}

std::optional<c10::IValue> read_constant(const std::string& field, const Json& json) {
  using enum c10::MemoryFormat;
  static const std::map<std::int64_t, c10::MemoryFormat> formats = {
      {1, Contiguous}, {2, ChannelsLast}, {3, ChannelsLast3d}, {4, Preserve}};
  static const std::map<std::int64_t, c10::Layout> layouts = {{7, c10::kStrided}};
  if (field == "as_none") return c10::IValue();
  if (field == "as_int") return read_integer(json);
  if (field == "as_float") return read_real(json);
  if (field == "as_bool") return json.get<bool>();
  if (field == "as_string") return read_string(json);
  if (field == "as_scalar_type") return read_dtype(json);
  if (field == "as_memory_format") return read_enumerator("memory format", formats, json);
  if (field == "as_layout") return read_enumerator("layout", layouts, json);
  if (field != "as_complex") return std::nullopt;
  return c10::complex<double>(read_real(json.at("real")), read_real(json.at("imag")));
}

std::vector<std::int64_t> read_sizes(const Json& json) {
  if (json.size() > kMaxDimensions) fail("a tensor has over {} dimensions", kMaxDimensions);
  std::vector<std::int64_t> sizes;
  for (const Json& size : read_array(json)) {
    sizes.push_back(size.contains("as_int") ? read_integer(size.at("as_int")) : -1);
  }
  return sizes;
}

ValueInfo read_tensor_info(const Json& json) {
  return {.is_tensor = true,
          .dtype = read_dtype(json.at("dtype")),
          .sizes = read_sizes(json.at("sizes"))};
}

}  // namespace muster::core::graph

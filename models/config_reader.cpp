#include "models/config_reader.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace muster::models {
namespace {

using nlohmann::json;

std::optional<std::int64_t> whole_number(const json& value, double lowest) {
  constexpr double kLargest = 1U << 30;
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number < lowest || number > kLargest || number != std::floor(number)) return std::nullopt;
  return static_cast<std::int64_t>(number);
}

}  // namespace

std::optional<Activation> activation_named(std::string_view name) {
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") {
    return Activation::kGeluTanh;
  }
  if (name == "gelu") return Activation::kGelu;
  if (name == "relu") return Activation::kRelu;
  if (name == "silu" || name == "swish") return Activation::kSilu;
  return std::nullopt;
}

ConfigReader::ConfigReader(const json& config, std::string path)
    : config_(config), path_(std::move(path)) {}

void ConfigReader::size(const char* key, std::int64_t& field) const {
  const json* value = find(key);
  if (value == nullptr) return;
  const auto number = whole_number(*value, 1);
  if (!number) refuse(key, "a whole number from 1 to 2^30, without quotes");
  field = *number;
}

void ConfigReader::count(const char* key, std::int64_t& field) const {
  const json* value = find(key);
  if (value == nullptr) return;
  const auto number = whole_number(*value, 0);
  if (!number) refuse(key, "a whole number from 0 to 2^30, without quotes");
  field = *number;
}

void ConfigReader::layers(const char* key, std::int64_t& field) const {
  size(key, field);
  if (field > kMaxLayers) refuse(key, fmt::format("{} at most", kMaxLayers));
}

void ConfigReader::sizes(const char* key, std::vector<std::int64_t>& field) const {
  constexpr std::string_view kExpected = "a list of whole numbers from 1 to 2^30";
  const json* list = find(key);
  if (list == nullptr) return;
  if (!list->is_array() || list->empty()) refuse(key, kExpected);
  field.clear();
  for (const json& value : *list) {
    const auto number = whole_number(value, 1);
    if (!number) refuse(key, kExpected);
    field.push_back(*number);
  }
}

void ConfigReader::fraction(const char* key, double& field) const {
  const json* value = find(key);
  if (value == nullptr) return;
  field = value->is_number() ? value->get<double>() : -1;
  if (field < 0 || field > 1) refuse(key, "a number from 0 to 1, without quotes");
}

void ConfigReader::positive(const char* key, double& field) const {
  const json* value = find(key);
  if (value == nullptr) return;
  field = value->is_number() ? value->get<double>() : 0;
  if (field <= 0) refuse(key, "a number above 0, without quotes");
}

void ConfigReader::flag(const char* key, bool& field) const {
  const json* value = find(key);
  if (value == nullptr) return;
  if (!value->is_boolean()) refuse(key, "true or false, without quotes");
  field = value->get<bool>();
}

void ConfigReader::text(const char* key, std::string& field) const {
  const json* value = find(key);
  if (value == nullptr) return;
  if (!value->is_string()) refuse(key, "a name in quotes");
  field = value->get<std::string>();
}

void ConfigReader::activation(const char* key, Activation& field) const {
  if (find(key) == nullptr) return;
  std::string name;
  text(key, name);
  const auto known = activation_named(name);
  if (!known) refuse(key, "gelu_new, gelu, relu or silu");
  field = *known;
}

void ConfigReader::token(const char* key, std::int64_t vocab_size,
                         std::optional<std::int64_t>& field) const {
  const json* value = find(key);
  if (value == nullptr || *value == -1) return;
  field = whole_number(*value, 0);
  if (!field || *field >= vocab_size) {
    refuse(key, fmt::format("a token id from 0 to {}", vocab_size - 1));
  }
}

void ConfigReader::row(const char* key, std::int64_t rows,
                       std::optional<std::int64_t>& field) const {
  const json* value = find(key);
  if (value == nullptr) return;
  const auto number = whole_number(*value, static_cast<double>(-rows));
  if (!number || *number >= rows) refuse(key, fmt::format("a token id from 0 to {}", rows - 1));
  field = (*number + rows) % rows;
}

void ConfigReader::tokens(const char* key, std::vector<std::int64_t>& field) const {
  const json* value = find(key);
  if (value == nullptr) return;
  field.clear();
  for (const json& element : value->is_array() ? *value : json::array({*value})) {
    const auto id = whole_number(element, -1);
    if (!id) refuse(key, "a token id, or a list of them");
    if (*id >= 0) field.push_back(*id);
  }
}

void ConfigReader::require(const char* key, const json& neutral) const {
  const json* value = find(key);
  if (value == nullptr || *value == neutral || (value->is_structured() && value->empty())) return;
  refuse(key, (neutral.is_null() ? "" : neutral.dump() + " or ") +
                  "left out; this program does not implement it");
}

void ConfigReader::require_multiple(const char* key, std::int64_t value, const char* divisor_key,
                                    std::int64_t divisor) const {
  if (value % divisor == 0) return;
  throw std::invalid_argument(fmt::format(R"("{}{}" is {}, but must be a multiple of "{}", {})",
                                          path_, key, value, divisor_key, divisor));
}

bool ConfigReader::is_null(const char* key) const {
  return config_.contains(key) && find(key) == nullptr;
}

const json* ConfigReader::find(const char* key) const {
  const auto found = config_.find(key);
  return found == config_.end() || found->is_null() ? nullptr : &*found;
}

void ConfigReader::refuse(const char* key, std::string_view expected) const {
  const json* value = find(key);
  std::string shown = "missing";
  if (value != nullptr) {
    shown = value->is_primitive() ? value->dump() : fmt::format("an {}", value->type_name());
  }
  throw std::invalid_argument(
      fmt::format(R"("{}{}" is {}, but must be {})", path_, key, shown, expected));
}

}  // namespace muster::models

#include "base/json_limits.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "base/text.h"

namespace muster {
namespace {

class JsonSurvey final : public nlohmann::json::json_sax_t {
 public:
  explicit JsonSurvey(const JsonLimits& limits) : limits_(limits) {}

  std::optional<std::string> excess() && { return std::move(excess_); }

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool number_float(number_float_t value, const string_t& /*text*/) override {
    if (!limits_.allows_reals) excess_ = fmt::format("has {}, which is no whole number", value);
    return count();
  }

  bool key(string_t& name) override {
    if (!limits_.allows_repeated_keys && !keys_.back().emplace(trimmed(name)).second) {
      excess_ = fmt::format("has the key \"{:.200}\" twice; remove one", name);
    }
    return !excess_;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

 private:
  bool count() {
    if (++values_ > limits_.values) {
      excess_ = fmt::format("has more than {} values", limits_.values);
    }
    return !excess_;
  }

  bool enter() {
    keys_.emplace_back();
    if (keys_.size() > limits_.depth) {
      excess_ = fmt::format("is nested more than {} deep", limits_.depth);
    }
    return count();
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  const JsonLimits& limits_;
  /// For each open array or object.
  std::vector<std::set<std::string>> keys_;
  std::size_t values_ = 0;
  std::optional<std::string> excess_;
};

}  // namespace

std::optional<std::string> json_excess(std::string_view text, const JsonLimits& limits) {
  using Input = nlohmann::json::input_format_t;
  JsonSurvey survey(limits);
  nlohmann::json::sax_parse(
      text, &survey, limits.format == JsonLimits::Format::kJson ? Input::json : Input::msgpack,
      /*strict=*/true, /*ignore_comments=*/true);
  return std::move(survey).excess();
}

}  // namespace muster

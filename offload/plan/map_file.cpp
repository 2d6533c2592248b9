#include "offload/plan/map_file.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/json_limits.h"
#include "base/text.h"

namespace muster::offload {
namespace {

constexpr std::size_t kLargestMapKib = 8192;

nlohmann::json parse_map_text(const std::string& text) {
  const auto excess = json_excess(text, {.values = 500'000, .allows_repeated_keys = false});
  if (excess) fail("it {}", *excess);
  try {
    return nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/true,
                                 /*ignore_comments=*/true);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view cause = error.what();
    fail("it is not JSON ({:.300}){}", cause.substr(cause.find(']') + 2),
         text.find('\'') == std::string::npos
             ? ""
             : ". JSON has double quotes; in Python, write it with json.dump and not print");
  }
}

Place place_in(const nlohmann::json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  return value.is_structured() ? fmt::format("an {}", value.type_name()) : value.dump();
}

DeviceMap map_in(const nlohmann::json& document) {
  if (!document.is_object()) {
    fail(R"(expected an object such as {{"encoder": 0, "head": "cpu"}}, but it holds a JSON {})",
         document.type_name());
  }
  const nlohmann::json* entries = &document;
  for (const char* wrapper : {"device_map", "hf_device_map"}) {
    const auto inner = document.find(wrapper);
    if (inner != document.end() && inner->is_object()) entries = &*inner;
  }
  DeviceMap map;
  for (const auto& item : entries->items()) {
    try {
      map.emplace(trimmed(item.key()), place_in(item.value()));
    } catch (const Error& error) {
      fail("at the key '{:.200}', {}", item.key(), error.what());
    }
  }
  return map;
}

}  // namespace

DeviceMap read_device_map(const std::filesystem::path& file) {
  const std::string text = read_text_file(file, "device map", kLargestMapKib);
  try {
    return map_in(parse_map_text(text));
  } catch (const Error& error) {
    fail("cannot read the device map {}: {}", file.string(), error.what());
  }
}

}  // namespace muster::offload

#include <cmath>
#include <nlohmann/json.hpp>

#include "runtime/tracking/file_trackers.h"
#include "runtime/tracking/log_file.h"

namespace muster::detail {
namespace {

using Json = nlohmann::ordered_json;

Json json_of(const LogValue& value) {
  // JSON has no such numbers. Python's `float` and JavaScript's `Number` read these texts.
  if (const auto* number = std::get_if<double>(&value.get()); number && !std::isfinite(*number)) {
    if (std::isnan(*number)) return "NaN";
    return *number > 0 ? "Infinity" : "-Infinity";
  }
  return std::visit([](const auto& plain) { return Json(plain); }, value.get());
}

Json json_of(const LogValues& values) {
  Json object = Json::object();
  for (const auto& [name, value] : values) object[name] = json_of(value);
  return object;
}

class JsonLinesTracker final : public Tracker {
 public:
  explicit JsonLinesTracker(const std::filesystem::path& folder) : file_(folder / "metrics.jsonl") {
    // An earlier run may have been cut off in the middle of a line.
    if (!file_.is_empty_or_ends_with('\n')) file_.append("\n");
  }

  void start(const std::string& project, const LogValues& config) override {
    write({{"time", wall_time()}, {"project", project}, {"config", json_of(config)}});
  }
  void log(const LogValues& values, std::int64_t step) override {
    write({{"time", wall_time()}, {"step", step}, {"values", json_of(values)}});
  }

 private:
  /// In ASCII, since some readers also end a line at Unicode's separators.
  void write(const Json& record) {
    file_.append(record.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) +
                 '\n');
  }

  LogFile file_;
};

}  // namespace

std::shared_ptr<Tracker> make_json_lines_tracker(const std::filesystem::path& folder) {
  return std::make_shared<JsonLinesTracker>(folder);
}

}  // namespace muster::detail

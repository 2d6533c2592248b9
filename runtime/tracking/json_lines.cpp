#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/elastic.h"
#include "base/file.h"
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

std::optional<std::int64_t> step_in(const std::string& line) {
  const Json record = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!record.contains("step") || !record.at("step").is_number_integer()) return std::nullopt;
  return record.at("step").get<std::int64_t>();
}

/// The line from which on steps never fall, and are `step` or later. Before it is another run, or
/// what stays of this one.
std::optional<std::size_t> first_line_from(const std::filesystem::path& path, std::int64_t step,
                                           const Launch& launch) {
  bool may_be_own = launch.has_loaded_state();
  std::optional<std::size_t> first;
  std::optional<std::int64_t> last;
  std::ifstream file(path);
  std::string line;
  for (std::size_t number = 0; std::getline(file, line); ++number) {
    const std::optional<std::int64_t> its = step_in(line);
    may_be_own =
        may_be_own || (!its && line.find(R"("launch":")" + launch.name + '"') != std::string::npos);
    if (!its || !may_be_own) continue;
    if (its < std::exchange(last, its)) first.reset();
    if (its >= step && !first) first = number;
  }
  return first;
}

class JsonLinesTracker final : public Tracker {
 public:
  JsonLinesTracker(const std::filesystem::path& folder, Launch launch)
      : launch_(std::move(launch)), path_(folder / "metrics.jsonl"), file_(path_) {
    // An earlier run may have been cut off in the middle of a line.
    if (!file_.is_empty_or_ends_with('\n')) file_.append("\n");
  }

  void start(const std::string& project, const LogValues& config) override {
    Json record = {{"time", wall_time()}, {"project", project}, {"config", json_of(config)}};
    if (!launch_.name.empty()) record["launch"] = launch_.name;
    write(record);
  }
  void log(const LogValues& values, std::int64_t step) override {
    write({{"time", wall_time()}, {"step", step}, {"values", json_of(values)}});
  }
  // Into a new file, which a rank of an earlier start that still lives does not have open.
  void rewind(std::int64_t step) override {
    if (!std::filesystem::is_regular_file(path_)) return;
    const std::optional<std::size_t> first = first_line_from(path_, step, launch_);
    if (!first && !elastic::Generation::of_this_process()) return;
    std::optional<LogFile> abandoned;
    if (first) abandoned.emplace(path_.parent_path() / "abandoned.jsonl");
    OutputFile kept(std::filesystem::canonical(path_));
    std::ifstream file(path_);
    std::string line;
    for (std::size_t number = 0; std::getline(file, line); ++number) {
      line += '\n';
      if (abandoned && number >= first && step_in(line)) {
        abandoned->append(line);
      } else {
        kept.append(std::as_bytes(std::span(line)));
      }
    }
    kept.publish();
    file_ = LogFile(path_);
  }

 private:
  /// In ASCII, since some readers also end a line at Unicode's separators.
  void write(const Json& record) {
    file_.append(record.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) +
                 '\n');
  }

  Launch launch_;
  std::filesystem::path path_;
  LogFile file_;
};

}  // namespace

std::shared_ptr<Tracker> make_json_lines_tracker(const std::filesystem::path& folder,
                                                 Launch launch) {
  return std::make_shared<JsonLinesTracker>(folder, std::move(launch));
}

}  // namespace muster::detail

#include "runtime/profile/chrome_trace.h"

#include <array>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "core/comm/agreement.h"

namespace muster::detail {
namespace {

struct Look {
  const char* category;
  std::size_t lane;
};

constexpr std::array kLanes = {"phase", "compute", "waiting", "communication", "pipeline"};
/// In the order of `Activity`.
constexpr std::array<Look, 8> kLooks = {{{"compute", 1},
                                         {"backward", 0},
                                         {"optimizer", 0},
                                         {"data", 0},
                                         {"communication", 3},
                                         {"waiting", 2},
                                         {"pipeline", 4},
                                         {"device", kLanes.size()}}};

/// With commas between them.
std::string events_of(int rank, const std::vector<core::Span>& spans,
                      std::chrono::steady_clock::time_point zero) {
  using Microseconds = std::chrono::duration<double, std::micro>;
  std::string text = fmt::format(
      R"({{"ph":"M","name":"process_name","pid":{0},"args":{{"name":"rank {0}"}}}})", rank);
  const auto out = std::back_inserter(text);
  std::map<std::size_t, std::string> lanes;
  for (std::size_t lane = 0; lane < kLanes.size(); ++lane) lanes[lane] = kLanes.at(lane);
  for (const core::Span& span : spans) {
    if (span.activity != core::Activity::kDevice) continue;
    lanes.try_emplace(kLanes.size() + span.stream, fmt::format("GPU stream {}", span.stream));
  }
  for (const auto& [lane, name] : lanes) {
    text += ",\n";
    fmt::format_to(out,
                   R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})",
                   rank, lane, name);
  }
  for (const core::Span& span : spans) {
    const Look& look = kLooks.at(static_cast<std::size_t>(span.activity));
    text += ",\n";
    fmt::format_to(
        out, R"({{"ph":"X","name":{},"cat":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f}}})",
        nlohmann::json(span.name).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace),
        look.category, rank, look.lane + span.stream, Microseconds(span.start - zero).count(),
        Microseconds(span.end - span.start).count());
  }
  return text;
}

}  // namespace

void write_chrome_trace(core::ProcessGroup& process_group, const std::vector<core::Span>& spans,
                        std::chrono::steady_clock::time_point zero,
                        const std::filesystem::path& file) {
  const std::string tag = "writing a profile";
  const bool writes = process_group.rank() == 0;
  std::ofstream stream;
  int error = 0;
  if (writes) {
    std::error_code reported_below;
    std::filesystem::create_directories(file.parent_path(), reported_below);
    stream.open(file);
    error = stream ? 0 : errno;
  }
  const std::string own = events_of(process_group.rank(), spans, zero);
  for (int rank = 0; rank < process_group.size(); ++rank) {
    const std::string events = core::broadcast_text(process_group, tag, own, rank);
    if (writes) stream << (rank == 0 ? "{\"traceEvents\":[\n" : ",\n") << events;
  }
  core::SharedFailure failure(process_group, tag);
  failure.attempt([&] {
    if (!writes || stream << "\n]}\n" << std::flush) return;
    fail("cannot write the trace to {}: {}", file.string(), errno_text(error != 0 ? error : errno));
  });
  failure.raise_if_any();
}

}  // namespace muster::detail

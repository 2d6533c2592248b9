#include "runtime/profile/profile_summary.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/resource.h>

#include <map>

#include "base/text.h"
#include "runtime/optim/optimizer_fields.h"

namespace muster::detail {
namespace {

using core::Activity;

/// Gives each moment to the most specific of the phases that are under way.
std::map<Activity, Seconds> time_by_phase(const std::vector<core::Span>& spans) {
  constexpr std::array kPhases = {Activity::kWaiting, Activity::kData, Activity::kBackward,
                                  Activity::kOptimizer};
  std::vector<std::tuple<std::chrono::steady_clock::time_point, Activity, int>> changes;
  for (const core::Span& span : spans) {
    if (std::ranges::find(kPhases, span.activity) == kPhases.end()) continue;
    changes.emplace_back(span.start, span.activity, 1);
    changes.emplace_back(span.end, span.activity, -1);
  }
  std::ranges::sort(changes);
  std::map<Activity, Seconds> times;
  std::map<Activity, int> under_way;
  std::chrono::steady_clock::time_point last;
  for (const auto& [time, activity, change] : changes) {
    const auto* const phase =
        std::ranges::find_if(kPhases, [&](Activity kind) { return under_way[kind] > 0; });
    if (phase != kPhases.end()) times[*phase] += time - last;
    under_way[activity] += change;
    last = time;
  }
  return times;
}

/// That in memory. Empty if some of it is of a kind that is not known.
std::optional<std::size_t> state_bytes(const Training& training) {
  std::size_t bytes = 0;
  for (const auto& record : training.optimizers()) {
    for (const auto& [parameter, state] : record->optimizer.state()) {
      const std::optional<StateFields> fields = fields_of(*state);
      if (!fields) return std::nullopt;
      for (const auto& [name, tensor] : fields->tensors) {
        if (tensor->defined() && !tensor->is_sparse() && !StateFile::holds(*tensor)) {
          bytes += tensor->nbytes();
        }
      }
    }
  }
  return bytes;
}

}  // namespace

std::string summarise_time(const std::vector<core::Span>& spans, Seconds length,
                           std::uint64_t steps) {
  std::map<Activity, Seconds> times = time_by_phase(spans);
  Seconds rest = length;
  for (const auto& [phase, time] : times) rest -= time;
  Seconds communication{0};
  for (const core::Span& span : spans) {
    if (span.activity == Activity::kCommunication) communication += span.end - span.start;
  }
  const auto share = [&](Seconds part) { return fmt::format("{:.0f}%", 100 * (part / length)); };
  const double milliseconds = 1000 * length.count();
  return fmt::format(
      "{}: forward and the rest {}, backward {}, optimizer {}, data {}, waiting {} (collectives "
      "ran for {})",
      steps > 0 ? fmt::format("{:.1f} ms a step, over {}",
                              milliseconds / static_cast<double>(steps), steps)
                : fmt::format("{:.1f} ms", milliseconds),
      share(rest), share(times[Activity::kBackward]), share(times[Activity::kOptimizer]),
      share(times[Activity::kData]), share(times[Activity::kWaiting]), share(communication));
}

std::string summarise_memory(Training& training) {
  std::size_t weights = 0;
  std::size_t gradients = 0;
  for (const at::Tensor& tensor : training.models().trained_tensors()) {
    weights += tensor.nbytes();
    if (tensor.requires_grad()) gradients += tensor.nbytes();
  }
  const std::optional<std::size_t> state = state_bytes(training);
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  std::string text =
      fmt::format("weights {}, gradients {}, optimizer {}, peak of the process {}",
                  size_text(weights), size_text(gradients), state ? size_text(*state) : "unknown",
                  size_text(static_cast<std::size_t>(usage.ru_maxrss) << 10));
  if (const c10::Device device = training.models().process_group().device(); device.is_cuda()) {
    const auto statistics = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
    text += ", of the GPU " +
            size_text(static_cast<std::size_t>(statistics.allocated_bytes.front().peak));
  }
  return text;
}

}  // namespace muster::detail

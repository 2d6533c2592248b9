#include "runtime/profile/profile.h"

#include <atomic>

#include "core/text.h"
#include "runtime/profile/chrome_trace.h"
#include "runtime/profile/profile_summary.h"

namespace muster::detail {
namespace {

/// About 100 MB. Phases and collectives are recorded past it.
constexpr std::size_t kMaxOperators = 1'000'000;
std::atomic<std::size_t> operators_seen = 0;

/// Only the outermost operators are recorded.
struct OperatorSpan final : at::ObserverContext {
  explicit OperatorSpan(const char* name) : traced(core::Activity::kOperator, name) {
    is_inside = true;
  }
  OperatorSpan(const OperatorSpan&) = delete;
  OperatorSpan& operator=(const OperatorSpan&) = delete;
  ~OperatorSpan() override { is_inside = false; }

  static inline thread_local bool is_inside = false;
  core::Traced traced;
};

std::unique_ptr<at::ObserverContext> enter_operator(const at::RecordFunction& call) {
  if (OperatorSpan::is_inside || ++operators_seen > kMaxOperators) return nullptr;
  return std::make_unique<OperatorSpan>(call.name());
}

}  // namespace

Profile::Profile(Training& training) : training_(training), steps_before_(training.steps()) {
  if (training.models().process_group().device().is_cuda()) device_.emplace(c10::kCUDA);
  // It gives the ranks' clocks a common zero.
  training.models().process_group().run(core::barrier("start_profile()"));
  core::start_trace();
  start_ = std::chrono::steady_clock::now();
  operators_seen = 0;
  callback_ = at::addThreadLocalCallback(
      at::RecordFunctionCallback(&enter_operator).scopes({at::RecordScope::FUNCTION}));
}

Profile::~Profile() { stop(); }

std::vector<core::Span> Profile::stop() {
  if (!callback_) return {};
  at::removeCallback(*callback_);
  callback_.reset();
  return core::stop_trace();
}

std::string Profile::finish(const std::filesystem::path& trace_file) {
  std::vector<core::Span> spans = stop();
  const Seconds length = std::chrono::steady_clock::now() - start_;
  if (device_) std::ranges::move(device_->stop(), std::back_inserter(spans));
  core::ProcessGroup& process_group = training_.models().process_group();
  if (operators_seen > kMaxOperators && process_group.rank() == 0) {
    core::warn(fmt::format("the trace has only the first {} operators; profile fewer steps",
                           kMaxOperators));
  }
  const std::uint64_t steps = std::max(training_.steps(), steps_before_) - steps_before_;
  std::string summary =
      fmt::format("rank {}: {}; {}", process_group.rank(), summarise_time(spans, length, steps),
                  summarise_memory(training_));
  write_chrome_trace(process_group, spans, start_, trace_file);
  return summary;
}

}  // namespace muster::detail

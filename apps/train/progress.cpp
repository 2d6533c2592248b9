#include "apps/train/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <system_error>

namespace muster::train {
namespace {

constexpr double kSecondsBetweenRedraws = 0.1;
constexpr double kSecondsBetweenLines = 5;
constexpr int kWidestBar = 30;

std::string clock_text(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

int terminal_columns() {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

/// The bytes of the whole lines up to that step. A run that was killed may have got further.
std::uintmax_t length_up_to(const std::filesystem::path& metrics, std::int64_t step) {
  std::ifstream file(metrics, std::ios::binary);
  std::uintmax_t length = 0;
  for (std::string line; std::getline(file, line) && !file.eof(); length += line.size() + 1) {
    const auto number = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (number.contains("step") && number.at("step") > step) break;
  }
  return length;
}

}  // namespace

void take_from_earlier_writers(const std::filesystem::path& metrics) {
  namespace fs = std::filesystem;
  if (std::error_code absent; !fs::is_regular_file(metrics, absent)) return;
  const fs::path file = fs::canonical(metrics);
  const fs::path copy = file.parent_path() / ("." + file.filename().string() + ".next");
  fs::remove(copy);
  fs::copy_file(file, copy);
  fs::rename(copy, file);
}

Progress::Progress(std::int64_t done, std::int64_t steps, std::filesystem::path metrics,
                   std::string unit)
    : unit_(std::move(unit)),
      steps_(steps),
      metrics_path_(std::move(metrics)),
      on_terminal_(::isatty(STDOUT_FILENO) == 1),
      first_(done + 1),
      step_(done) {
  if (metrics_path_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(metrics_path_.parent_path(), ignored);
  if (done > 0 && std::filesystem::is_regular_file(metrics_path_, ignored)) {
    std::filesystem::resize_file(metrics_path_, length_up_to(metrics_path_, done));
  }
  metrics_.open(metrics_path_, done > 0 ? std::ios::app : std::ios::trunc);
  require_metrics_written();
}

Progress::~Progress() {
  if (on_terminal_ && step_ >= first_) std::cout << '\n' << std::flush;
}

void Progress::add(const StepResult& result) {
  ++step_;
  if (metrics_.is_open()) {
    metrics_ << fmt::format(R"({{"step": {}, "loss": {}, "seconds": {}, "lr": {}{}}})", step_,
                            result.loss, result.seconds, result.lr,
                            result.was_skipped ? R"(, "skipped": true)" : "")
             << '\n'
             << std::flush;
    require_metrics_written();
  }
  // The first step is slow, so the average starts afresh at the second.
  const double weight = 1 / static_cast<double>(std::clamp<std::int64_t>(step_ - first_, 1, 20));
  seconds_per_step_ += weight * (result.seconds - seconds_per_step_);
  units_per_step_ += weight * (static_cast<double>(result.units) - units_per_step_);
  seconds_since_shown_ += result.seconds;
  if (step_ == first_ || step_ == steps_ ||
      seconds_since_shown_ >= (on_terminal_ ? kSecondsBetweenRedraws : kSecondsBetweenLines)) {
    show(result);
  }
}

void Progress::say(const std::string& line) const {
  std::cout << fmt::format("{:<{}}\n", line, on_terminal_ ? terminal_columns() - 1 : 0)
            << std::flush;
}

void Progress::show(const StepResult& result) {
  seconds_since_shown_ = 0;
  std::string line = fmt::format(
      "step {:>{}}/{}  loss {:7.4f}  {:6.0f} {}/s  {:>5} left", step_,
      std::to_string(steps_).size(), steps_, result.loss, units_per_step_ / seconds_per_step_,
      unit_, clock_text(static_cast<double>(steps_ - step_) * seconds_per_step_));
  if (!on_terminal_) {
    std::cout << line << '\n' << std::flush;
    return;
  }
  // A line that reached the last column would wrap, and could not be redrawn.
  const int columns = terminal_columns() - 1;
  if (const int width = std::min(kWidestBar, columns - static_cast<int>(line.size()) - 3);
      width > 0) {
    const std::string done(static_cast<std::size_t>(width * step_ / steps_), '#');
    line = fmt::format("[{:-<{}}] {}", done, width, line);
  }
  std::cout << fmt::format("{:<{}.{}}\r", line, columns, columns) << std::flush;
}

void Progress::require_metrics_written() const {
  if (metrics_) return;
  throw std::system_error(errno, std::generic_category(), "cannot write " + metrics_path_.string());
}

}  // namespace muster::train

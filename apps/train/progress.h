#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

namespace muster::train {

struct StepResult {
  double loss = 0;
  double lr = 0;
  bool was_skipped = false;
  /// Tokens or rows.
  std::int64_t units = 0;
  double seconds = 0;
};

/// Replaces the file with a copy, which a rank of an earlier start that still lives has not open.
void take_from_earlier_writers(const std::filesystem::path& metrics);

/// Reports steps to a person (a bar on a terminal, else a line now and then) and to the metrics
/// file.
class Progress {
 public:
  /// `metrics` may be empty. Its lines for the steps that are `done` stay.
  Progress(std::int64_t done, std::int64_t steps, std::filesystem::path metrics,
           std::string unit = {});
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void add(const StepResult& result);
  /// Prints a line that the bar will not overwrite.
  void say(const std::string& line) const;

 private:
  void show(const StepResult& result);
  void require_metrics_written() const;

  std::string unit_;
  std::int64_t steps_;
  std::filesystem::path metrics_path_;
  std::ofstream metrics_;
  bool on_terminal_;
  std::int64_t first_;
  std::int64_t step_;
  /// Smoothed over the last steps.
  double seconds_per_step_ = 0;
  double units_per_step_ = 0;
  double seconds_since_shown_ = 0;
};

}  // namespace muster::train

#pragma once

#include <ATen/core/Tensor.h>
#include <muster/gradient_norm.h>

#include <concepts>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace muster {

/// A bool, a number or a text. A tensor must have one element.
class LogValue {
 public:
  /// The kinds that a tracker has to handle.
  using Variant = std::variant<bool, std::int64_t, double, std::string>;

  /// From a value of each kind. An integer above the signed range becomes text.
  template <std::integral Integer>
  LogValue(Integer value) : value_(static_cast<std::int64_t>(value)) {
    if constexpr (std::same_as<Integer, bool>) {
      value_ = value;
    } else if constexpr (std::is_unsigned_v<Integer>) {
      // Such as a seed, of which a `double` would lose digits.
      if (std::get<std::int64_t>(value_) < 0) value_ = std::to_string(value);
    }
  }
  LogValue(double value) : value_(value) {}
  LogValue(const GradientNorm& value) : value_(static_cast<double>(value)) {}
  LogValue(std::string value) : value_(std::move(value)) {}
  LogValue(const char* value) : value_(std::string(value)) {}
  LogValue(const at::Tensor& value);

  /// The value, for `std::visit`.
  const Variant& get() const { return value_; }

 private:
  Variant value_;
};

/// Values by name.
using LogValues = std::map<std::string, LogValue>;

/// Where a run's figures go. Derive from it for a service of your own. Only rank 0's is called.
class Tracker {
 public:
  virtual ~Tracker() = default;

  /// Called by `init_trackers`.
  virtual void start(const std::string& /*project*/, const LogValues& /*config*/) {}
  /// Called by `log`.
  virtual void log(const LogValues& values, std::int64_t step) = 0;
  /// Called after a restart or a loaded checkpoint, before the first new step is logged. What has
  /// been logged from that step on is about to be logged again.
  virtual void rewind(std::int64_t /*step*/) {}
  /// Called by `end_training`.
  virtual void finish() {}
};

/// Fill it by field name.
struct TrackerOptions {
  /// Any of `jsonl` and `tensorboard`.
  std::vector<std::string> log_with{};
  /// Those write into a folder in this one, which is named after the project.
  std::filesystem::path logging_dir = "runs";
  /// The run's hyperparameters.
  LogValues config{};
  /// Trackers of your own, used beside those of `log_with`.
  std::vector<std::shared_ptr<Tracker>> custom{};
};

}  // namespace muster

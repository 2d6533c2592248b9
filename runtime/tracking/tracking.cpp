#include <muster/partial_state.h>

#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "core/comm/agreement.h"
#include "core/text.h"
#include "runtime/ranks/job.h"
#include "runtime/tracking/file_trackers.h"

namespace muster {
namespace {

void check_tracking(const std::filesystem::path& project, const TrackerOptions& options) {
  for (const std::string& name : options.log_with) {
    if (name != "jsonl" && name != "tensorboard") {
      fail("log_with names the tracker '{}', but there are only jsonl and tensorboard", name);
    }
  }
  if (std::ranges::count(options.custom, nullptr) > 0) fail("one of the custom trackers is null");
  const bool stays_inside =
      !project.empty() && project.is_relative() &&
      std::ranges::none_of(project, [](const auto& part) { return part == ".."; });
  if (!options.log_with.empty() && !stays_inside) {
    fail("the project's name '{}' must do as the name of a folder in logging_dir",
         project.string());
  }
}

std::vector<std::shared_ptr<Tracker>> start_trackers(const detail::Job& job,
                                                     const std::string& project,
                                                     const TrackerOptions& options) {
  const bool may_restart =
      job.settings.is_elastic() || job.settings.max_restarts > 0 || job.has_gone_back;
  const auto run_id = may_restart ? environment_variable("TORCHELASTIC_RUN_ID") : std::nullopt;
  const detail::Launch launch{run_id ? fmt::format("{:x}", std::hash<std::string>()(*run_id)) : "",
                              [&job] { return job.has_loaded_state; }};
  check_tracking(project, options);
  const std::filesystem::path folder = options.logging_dir / project;
  std::vector<std::shared_ptr<Tracker>> trackers;
  for (const std::string& name : std::set(options.log_with.begin(), options.log_with.end())) {
    trackers.push_back(name == "jsonl" ? detail::make_json_lines_tracker(folder, launch)
                                       : detail::make_tensorboard_tracker(folder, launch));
  }
  trackers.insert(trackers.end(), options.custom.begin(), options.custom.end());
  for (const auto& tracker : trackers) tracker->start(project, options.config);
  return trackers;
}

}  // namespace

LogValue::LogValue(const at::Tensor& value) {
  if (!value.defined()) fail("an undefined tensor cannot be logged");
  if (value.numel() != 1 || value.is_complex()) {
    fail("only a tensor of one real number can be logged, but this is {} {}; reduce it first",
         core::dtype_text(value.scalar_type()), core::shape_text(value.sizes()));
  }
  if (value.is_floating_point()) {
    value_ = value.item<double>();
  } else if (value.scalar_type() == at::kBool) {
    value_ = value.item<bool>();
  } else {
    value_ = value.item<std::int64_t>();
  }
}

void PartialState::init_trackers(const std::string& project, const TrackerOptions& options) {
  std::vector<std::shared_ptr<Tracker>> started;
  core::SharedFailure failure(*job_->world, "init_trackers()");
  failure.attempt([&] {
    if (trackers_) fail("the trackers are running already; call end_training() first");
    if (is_main_process()) started = start_trackers(*job_, project, options);
  });
  failure.raise_own_or_any();
  trackers_ = std::move(started);
}

void PartialState::log(const LogValues& values, std::int64_t step) {
  if (!trackers_) fail("log() has nowhere to write; call init_trackers() first");
  if (step > job_->logged_step) {
    job_->logged_step = step;
    if (std::exchange(job_->has_gone_back, false)) {
      for (const auto& tracker : *trackers_) tracker->rewind(step);
    }
  }
  for (const auto& tracker : *trackers_) tracker->log(values, step);
}

void PartialState::end_training() {
  const auto trackers = std::exchange(trackers_, std::nullopt);
  if (!trackers) return;
  // One that fails must not cost the others their last records.
  std::exception_ptr first_error;
  for (const auto& tracker : *trackers) {
    try {
      tracker->finish();
    } catch (...) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace muster

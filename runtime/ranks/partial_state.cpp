#include <ATen/Context.h>
#include <fmt/ranges.h>
#include <muster/partial_state.h>

#include <iostream>

#include "base/table.h"
#include "core/comm/agreement.h"
#include "runtime/ranks/job.h"
#include "runtime/ranks/random_streams.h"

namespace muster {
namespace detail {

void run_in_turn(Job& job, bool goes_first, const std::function<void()>& body) {
  core::SharedFailure failure(*job.world, "main_process_first()");
  if (goes_first) failure.attempt(body);
  failure.raise_own_or_any();
  if (!goes_first) body();
}

void print_line(const std::string& text) {
  // One write, so that the lines of ranks and threads do not mix.
  std::cout << text + '\n' << std::flush;
}

std::string with_rank(const Job& job, const std::string& text) {
  const std::string prefix = fmt::format("[rank {}] ", job.membership.rank);
  std::string lines = prefix;
  for (const char letter : text) {
    lines += letter;
    if (letter == '\n') lines += prefix;
  }
  return lines;
}

void print_all_lines(Job& job, const std::string& text) {
  const auto lines = core::gather_text(*job.world, "print_in_order()", with_rank(job, text));
  if (job.membership.rank == 0) print_line(fmt::format("{}", fmt::join(lines, "\n")));
}

}  // namespace detail

PartialState::PartialState(const World& world) : world_(world), job_(world.job_.get()) {}

int PartialState::process_index() const { return job_->membership.rank; }
int PartialState::local_process_index() const { return job_->membership.local_rank; }
int PartialState::num_processes() const { return job_->membership.size; }

c10::Device PartialState::device() const { return job_->world->device(); }

SettingTexts PartialState::launch_settings() const { return print_settings(job_->settings); }

ProcessGroup PartialState::world_group() const { return ProcessGroup(*job_->world); }
ProcessGroup PartialState::data_parallel_group() const {
  return ProcessGroup(job_->data_parallel());
}

DeviceMesh PartialState::device_mesh() const {
  const core::Mesh mesh = job_->mesh(*job_->world, job_->default_shard_size(job_->settings));
  std::vector<DeviceMesh::Axis> axes;
  for (const auto& [name, size] : mesh.axes()) axes.push_back({name, size});
  return {world_group(), std::move(axes)};
}

void PartialState::wait_for_everyone() { job_->world->run(core::barrier("wait_for_everyone()")); }

void PartialState::set_trigger() { job_->trigger = true; }

bool PartialState::check_trigger() {
  std::vector<std::uint8_t> flags = {static_cast<std::uint8_t>(job_->trigger.exchange(false))};
  core::any_rank(*job_->world, "check_trigger()", flags);
  return flags.front() != 0;
}

void set_seed(std::uint64_t seed, const SeedOptions& options) {
  if (options.device_specific) {
    // Model-parallel ranks must draw the same.
    seed += static_cast<std::uint64_t>(detail::Job::present_reader());
  }
  at::manual_seed(seed);
  if (options.device_specific) detail::random_streams::keep(seed);
  if (options.deterministic) at::globalContext().setDeterministicAlgorithms(true, false);
}

}  // namespace muster

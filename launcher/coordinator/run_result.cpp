#include "launcher/coordinator/run_result.h"

#include <fmt/format.h>

#include <algorithm>

namespace muster::launcher {

void RunResult::note_interrupt(int signal) {
  if (!is_bad()) interrupt_ = signal;
}

void RunResult::note_fault(std::string text) {
  if (!is_bad()) fault_ = std::move(text);
}

void RunResult::note(int participant, const Message& report) {
  if (std::holds_alternative<Failing>(report) && !is_bad()) failed_participant_ = participant;
  if (const auto* ended = std::get_if<Ended>(&report)) endings_[participant] = *ended;
  if (const auto* left = std::get_if<LeftEarly>(&report)) left_early_ = left->rank;
  if (const auto* stalled = std::get_if<Stalled>(&report)) {
    has_stalled_ |= !is_bad();
    note_fault(fmt::format("rank {} has been suspended, as by SIGSTOP, for longer than --timeout",
                           stalled->rank));
  }
  someone_waits_ |= std::holds_alternative<Arrived>(report);
  if (someone_waits_ && left_early_) {
    note_fault(
        fmt::format("rank {} ended without making a muster::Accelerator, while other ranks wait "
                    "for it in theirs; all ranks must make one",
                    *left_early_));
  }
}

bool RunResult::is_worth_retrying() const {
  const std::optional<Failure> failure = first_failure();
  return failure && failure->pid != 0;
}

std::optional<Failure> RunResult::first_failure() const {
  if (!failed_participant_ || !has_ended(*failed_participant_) ||
      !endings_.at(*failed_participant_).failure) {
    return std::nullopt;
  }
  Failure first = endings_.at(*failed_participant_).failure.value();
  for (const auto& [participant, ended] : endings_) {
    std::ranges::copy(ended.stopped, std::back_inserter(first.stopped));
    if (participant == *failed_participant_ || !ended.failure || ended.failure->pid == 0) continue;
    first.also_failed.push_back(ended.failure->rank);
    std::ranges::copy(ended.failure->also_failed, std::back_inserter(first.also_failed));
  }
  return first;
}

Finish RunResult::conclusion() const {
  if (const auto failure = first_failure()) {
    return {failure->ending.status(), failure_report(*failure)};
  }
  if (failed_participant_) {
    return {1, fmt::format("muster: a rank of launcher {} failed, and that launcher was lost "
                           "before it said more\n",
                           *failed_participant_)};
  }
  if (!fault_.empty()) return {1, fmt::format("muster: {}\n", fault_)};
  Finish finish;
  if (interrupt_ != 0) finish = {128 + interrupt_, interruption_report(interrupt_)};
  for (const auto& [participant, ended] : endings_) {
    finish.report += ended.notes;
    if (!ended.failure || ended.failure->pid != 0) continue;
    finish.report += failure_report(*ended.failure);
    if (finish.status == 0) finish.status = ended.failure->ending.status();
  }
  return finish;
}

}  // namespace muster::launcher

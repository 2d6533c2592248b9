#pragma once

#include <filesystem>
#include <optional>

#include "base/secret.h"
#include "launcher/plan/plan.h"

// Note [Elastic jobs]
// Every launcher is a member, and one also runs the coordinator. That starts the ranks whenever it
// has enough members, and again when one is lost or new ones have come.
//
// Which one that is, a folder decides that the machines share. Each coordinator has a term, and
// gets it by making the file of that number, which only one can. There it keeps its address, and a
// count that grows while it has enough members. A member that cannot reach it and sees the count
// stand still takes the next term. A coordinator that finds a later term steps down. No clocks are
// compared. Machines that do not see the folder never lead, but for machine 0.
//
// Ranks of an earlier start may yet be alive, as on a machine that was only suspended. See Note
// [Fencing] for why they cannot touch the checkpoints.
namespace muster::launcher {

/// What a coordinator keeps in the file of its term.
struct LeaseRecord {
  std::int64_t term = 0;
  std::string host;
  /// 0 while the file is being made.
  int port = 0;
  std::int64_t beats = 0;
  /// How often the ranks have been started, and how often they have failed by themselves.
  int starts = 0;
  int failures = 0;
  /// The job's exit status. Negative until it has ended.
  int status = -1;

  bool has_ended() const { return status >= 0; }
  bool operator==(const LeaseRecord&) const = default;
};

/// One job's files in the shared folder.
class Lease {
 public:
  /// Throws if a --rdzv-dir cannot be written.
  Lease(const Plan& plan, const Secret& secret);

  /// The job's name, which only holders of the secret can work out.
  const std::string& job() const { return job_; }
  /// A member that spells machine 0's address otherwise than that does learns the name from it.
  void rename(std::string job) { job_ = std::move(job); }

  /// That of the latest term. Empty if there is none here.
  std::optional<LeaseRecord> read() const;
  /// Takes the term after `latest`, or without one the first. Empty if another was faster. A first
  /// term needs no folder.
  std::optional<std::int64_t> take_after(const std::optional<LeaseRecord>& latest) const;
  void write(const LeaseRecord& record) const;
  bool has_term_after(std::int64_t term) const;

 private:
  std::filesystem::path folder() const { return parent_ / job_; }
  std::filesystem::path file_of(std::int64_t term) const;
  void remove_old_jobs() const;

  std::filesystem::path parent_;
  std::string job_;
};

}  // namespace muster::launcher

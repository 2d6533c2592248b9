#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/settings.h"
#include "base/table.h"
#include "launcher/rendezvous/report.h"

// Note [The coordinator and its agents]
// One launcher leads a job. Each group of ranks is run by a worker group, which reports to the
// coordinator and takes its orders. The coordinator may have a worker group of its own. The others
// belong to node agents: the launchers of the other machines, or under mpirun one agent for each
// rank.
namespace muster::launcher {

// From a node agent or a worker group.

struct Hello {
  std::string version;
  std::string job;
  /// The machine's rank, or an agent's rank.
  int participant = 0;
  std::string host;
  /// Empty from an agent, which has yet to be told.
  SettingTexts settings;
  std::vector<std::string> command;
  /// An agent's place on its machine, and the port that it holds for rank 0.
  int local_rank = 0;
  int local_size = 1;
  int store_port = 0;
};
/// A rank has failed. The details follow in `Ended`.
struct Failing {};
/// A rank waits for the others to arrive.
struct Arrived {};
/// A rank has ended well, without ever arriving.
struct LeftEarly {
  int rank = 0;
};
/// A rank has been suspended for longer than the time-out.
struct Stalled {
  int rank = 0;
};
/// An agent's output has not been taken for the time-out.
struct HeldUp {};
/// All of a worker group's ranks have ended.
struct Ended {
  std::optional<Failure> failure;
  std::vector<int> stopped;
  /// Shown unless the job has failed.
  std::string notes;
  /// Whether a rank may have ended because it was asked to save and stop.
  bool has_yielded = false;
  bool has_stepped = false;
};

/// This machine is about to leave an elastic job.
struct Leaving {};

// From the coordinator.

struct Warning {
  std::string text;
};
struct Start {
  /// For an agent. A launcher has its own.
  SettingTexts settings;
  std::vector<std::string> command;
  int first_rank = 0;
  int ranks = 1;
  int first_local_rank = 0;
  int local_size = 1;
  int machine = 0;
  int machines = 1;
  std::string store_host;
  int store_port = 0;
  std::string run_id;
  int restarts = 0;
  /// In an elastic job, as `elastic::Generation` prints it.
  std::string generation;
  /// For the ranks. It is never sent: each launcher fills it in.
  std::string secret;
};
/// A launcher has been taken into an elastic job.
struct Welcome {
  /// See `Lease`.
  std::string job;
  std::int64_t term = 0;
  /// The coordinator's.
  std::string host;
};
/// It runs without this machine for now.
struct Spare {};
/// The ranks are to save and end at their next step's end.
struct Regroup {};
/// The job has failed elsewhere.
struct Abort {};
struct Finish {
  int status = 0;
  std::string report;
};

// From either.

/// A signal for all ranks, as `Events::wait` returns them.
struct Relay {
  int signal = 0;
};
/// See `Heartbeat`.
struct Ping {};
struct Pong {};

using Message =
    std::variant<Hello, Failing, Arrived, LeftEarly, Stalled, Ended, Warning, Start, Abort, Finish,
                 Relay, Ping, Pong, HeldUp, Leaving, Welcome, Spare, Regroup>;

}  // namespace muster::launcher

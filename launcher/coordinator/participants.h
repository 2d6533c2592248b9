#pragma once

#include <map>

#include "launcher/coordinator/run_result.h"
#include "launcher/plan/plan.h"
#include "launcher/rendezvous/reception.h"

namespace muster::launcher {

/// What this launcher says of itself.
Hello introduce(const Plan& plan);

/// The coordinator's node agents: who has come, and who may.
class Participants {
 public:
  /// `job` is the name that guests must give.
  Participants(const Plan& plan, std::string job);

  std::map<int, Reception::Guest>& taken() { return taken_; }
  std::vector<int> vacant() const;
  /// As in "machines 1, 3". Under mpirun they are ranks.
  std::string name(const std::vector<int>& participants) const;
  /// Admits a guest, or sends it away with the reason. Before the start, a clash with a guest of
  /// this job goes into the run's result. A guest of another job must not disturb this one.
  void receive(Reception::Guest guest, bool has_started, RunResult& run_result);
  void tell_all(const Message& message, int except = -1);

 private:
  std::string clash_with(const Hello& guest) const;

  Hello own_;
  bool are_agents_;
  int count_;
  std::map<int, Reception::Guest> taken_;
};

}  // namespace muster::launcher

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// What Slurm's variables say.
namespace muster::slurm {

/// This process as one of the tasks that `srun` started.
struct Step {
  /// Of the job and the step.
  std::string id;
  int task = 0;
  int tasks = 1;
  int local_task = 0;
  int local_tasks = 1;
  std::string first_host;
};

/// Empty outside `srun`, as in a batch script.
std::optional<Step> current_step();

struct Node {
  std::string name;
  int tasks = 1;
};

/// Empty outside an allocation.
std::vector<Node> allocated_nodes();

/// `a[08-10],b` is a08, a09, a10 and b.
std::vector<std::string> expand_hosts(std::string_view list);
/// `2(x3),1` is 2, 2, 2 and 1.
std::vector<int> expand_counts(std::string_view list);

}  // namespace muster::slurm

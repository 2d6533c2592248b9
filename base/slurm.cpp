#include "base/slurm.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <sstream>

#include "base/descriptor.h"
#include "base/fail.h"
#include "base/text.h"

namespace muster::slurm {
namespace {

constexpr int kMaxTasks = 1 << 20;

/// Splits at the commas outside brackets.
std::vector<std::string_view> items_of(std::string_view list) {
  std::vector<std::string_view> items;
  std::size_t start = 0;
  bool in_brackets = false;
  for (std::size_t i = 0; i <= list.size(); ++i) {
    if (i == list.size() || (list[i] == ',' && !in_brackets)) {
      items.push_back(list.substr(start, i - start));
      start = i + 1;
    } else if (list[i] == '[' || list[i] == ']') {
      in_brackets = list[i] == '[';
    }
  }
  return items;
}

int count_in(std::string_view text) {
  int value = -1;
  const char* last = std::to_address(text.end());
  if (std::from_chars(std::to_address(text.begin()), last, value).ptr != last || value < 0 ||
      value > kMaxTasks) {
    fail("cannot read Slurm's variables: '{}' is not a number from 0 to {}", text, kMaxTasks);
  }
  return value;
}

[[noreturn]] void fail_too_many_hosts() {
  fail("cannot read Slurm's variables: they name more than {} hosts", kMaxTasks);
}

void expand_into(std::vector<std::string>& hosts, const std::string& pattern) {
  constexpr int kMaxRanges = 16;
  if (std::ranges::count(pattern, '[') > kMaxRanges) fail_too_many_hosts();
  const std::size_t open = pattern.find('[');
  const std::size_t close = pattern.find(']', open);
  if (close == std::string::npos) {
    if (hosts.size() == kMaxTasks) fail_too_many_hosts();
    hosts.push_back(pattern);
    return;
  }
  for (const auto range : items_of(std::string_view(pattern).substr(open + 1, close - open - 1))) {
    const std::string_view first = range.substr(0, range.find('-'));
    const int last = count_in(first == range ? first : range.substr(first.size() + 1));
    if (last < count_in(first)) fail("cannot read Slurm's variables: [{}] runs backwards", range);
    for (int number = count_in(first); number <= last; ++number) {
      expand_into(hosts, fmt::format("{}{:0{}}{}", pattern.substr(0, open), number, first.size(),
                                     pattern.substr(close + 1)));
    }
  }
}

std::vector<Node> nodes_from(const char* hosts_variable, const char* tasks_variable) {
  const auto hosts = environment_variable(hosts_variable);
  if (!hosts) return {};
  const std::vector<int> tasks = expand_counts(environment_variable(tasks_variable).value_or("1"));
  std::vector<Node> nodes;
  for (std::string& host : expand_hosts(*hosts)) {
    nodes.push_back({std::move(host), nodes.size() < tasks.size() ? tasks[nodes.size()] : 1});
  }
  return nodes;
}

/// What is typed into the shell of `srun --pty` runs once, however many tasks that has. The tasks
/// of an `srun` that is typed there inherit the variable, but not the terminal. A program that
/// stands in the shell's place is a task too.
bool is_in_interactive_shell() {
  return environment_variable("SLURM_PTY_PORT") &&
         environment_variable("SLURM_TASK_PID") != std::to_string(::getpid()) &&
         Descriptor(::open("/dev/tty", O_RDONLY | O_NOCTTY | O_CLOEXEC));
}

/// A batch script inherits the variables of the step in which `sbatch` was typed. What tells it
/// from a task is the title of the Slurm process above it.
bool is_in_batch_script() {
  for (pid_t process = ::getppid(); process > 1;) {
    std::string text;
    std::getline(std::ifstream(fmt::format("/proc/{}/cmdline", process)), text, '\0');
    if (text.starts_with("slurmstepd")) return text.find(".batch") != std::string::npos;
    // As in `12 (a name) S 11`.
    std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), text, '\0');
    char state = 0;
    process = 0;
    std::istringstream(text.substr(text.rfind(')') + 1)) >> state >> process;
  }
  return false;
}

}  // namespace

std::optional<Step> current_step() {
  const auto tasks = integer_variable("SLURM_STEP_NUM_TASKS", 1, kMaxTasks);
  const std::vector<Node> nodes = nodes_from("SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE");
  if (!tasks || nodes.empty() || is_in_interactive_shell() || is_in_batch_script()) {
    return std::nullopt;
  }
  const int node =
      integer_variable("SLURM_NODEID", 0, static_cast<int>(nodes.size()) - 1).value_or(0);
  return Step{
      .id = fmt::format("slurm-{}.{}", environment_variable("SLURM_JOB_ID").value_or(""),
                        environment_variable("SLURM_STEP_ID").value_or("")),
      .task = integer_variable("SLURM_PROCID", 0, *tasks - 1).value_or(0),
      .tasks = *tasks,
      .local_task = integer_variable("SLURM_LOCALID", 0, *tasks - 1).value_or(0),
      .local_tasks = nodes.size() == 1 ? *tasks : nodes[static_cast<std::size_t>(node)].tasks,
      .first_host = nodes.front().name};
}

std::vector<Node> allocated_nodes() {
  return nodes_from("SLURM_JOB_NODELIST", "SLURM_TASKS_PER_NODE");
}

std::vector<std::string> expand_hosts(std::string_view list) {
  std::vector<std::string> hosts;
  for (const std::string_view item : items_of(list)) expand_into(hosts, std::string(item));
  return hosts;
}

std::vector<int> expand_counts(std::string_view list) {
  std::vector<int> counts;
  for (const std::string_view item : items_of(list)) {
    const std::size_t mark = item.find("(x");
    const int times = mark == std::string_view::npos
                          ? 1
                          : count_in(item.substr(mark + 2, item.size() - mark - 3));
    if (std::ssize(counts) + times > kMaxTasks) fail_too_many_hosts();
    counts.insert(counts.end(), static_cast<std::size_t>(times), count_in(item.substr(0, mark)));
  }
  return counts;
}

}  // namespace muster::slurm

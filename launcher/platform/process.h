#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/platform/reaper.h"
#include "muster/error.h"

namespace muster::launcher {

/// How a process ended.
struct Ending {
  int code = 0;
  int signal = 0;

  /// As a shell would give it.
  int status() const { return signal != 0 ? 128 + signal : code; }
};

/// The program could not be started. `status` is a shell's: 127 if it is missing, else 126.
class StartError : public Error {
 public:
  StartError(const std::string& message, int exit_status) : Error(message), status(exit_status) {}
  int status;
};

/// Searches the PATH as a shell would. Throws a `StartError` if the program is not there.
std::filesystem::path locate(const std::string& program);

using Variables = std::map<std::string, std::string>;

struct ProcessSpec {
  std::vector<std::string> command;
  Variables variables;
  bool keeps_input = false;
  int output_fd = STDOUT_FILENO;
  int error_fd = STDERR_FILENO;
  /// One more that it gets, if any.
  int inherited_fd = -1;
  /// Empty: any.
  std::vector<int> cpus;
};

/// A rank, or mpirun, leading a session of its own. Destruction kills all that is left of it.
class Process {
 public:
  /// Forks, so no other thread may be running. If the launcher is killed, the reaper kills this
  /// too, with all that it started. Without one, only the process itself is killed.
  Process(ProcessSpec spec, const Reaper* reaper);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  /// Signals the rank and whatever it started.
  void signal_all(int signal) const;
  /// Empty while the rank runs. It stays a zombie until destruction, which keeps the number of its
  /// group from passing to a stranger.
  std::optional<Ending> ending() const;
  bool is_suspended() const;

  /// Becomes readable when the rank sends something through the error channel.
  int channel() const { return channel_.get(); }
  void read_channel();
  bool has_arrived() const { return has_arrived_; }
  bool has_stepped() const { return has_stepped_; }
  bool has_yielded() const { return has_yielded_; }
  const std::string& error_message() const { return error_message_; }

 private:
  void kill_and_reap() const;

  pid_t pid_ = -1;
  Descriptor channel_;
  bool has_arrived_ = false;
  bool has_stepped_ = false;
  bool has_yielded_ = false;
  std::string error_message_;
};

}  // namespace muster::launcher

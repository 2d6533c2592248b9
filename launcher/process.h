#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "launcher/environment.h"
#include "launcher/guardian.h"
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

struct ProcessSpec {
  std::vector<std::string> command;
  Variables variables;
  bool keeps_input = false;
  int output_fd = -1;
  int error_fd = -1;
};

/// One rank, leading a session of its own. Destruction kills all that is left of it.
class Process {
 public:
  /// Forks, so no other thread may be running.
  Process(ProcessSpec spec, const Guardian& guardian);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  /// Signals the rank and whatever it started.
  void signal_group(int signal) const;
  /// Empty while the rank runs. It stays a zombie until destruction, which keeps the number of its
  /// group from passing to a stranger.
  std::optional<Ending> ending() const;
  /// What the rank sent through the error channel.
  std::string take_error_message() const;

 private:
  void kill_and_reap() const;

  pid_t pid_ = -1;
  Descriptor error_messages_;
};

}  // namespace muster::launcher

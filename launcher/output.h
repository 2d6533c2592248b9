#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "launcher/events.h"
#include "launcher/pipe.h"

namespace muster::launcher {

/// Copies the ranks' output to the launcher's, whole lines at a time, and keeps each rank's last
/// lines. It has its own thread, so that a slow reader holds up the ranks but not their
/// supervision.
class Output {
 public:
  /// With `log_folder`, each rank's output is also appended to a file there. With
  /// `mimic_terminals`, a rank writes to a terminal if the launcher does, so that it buffers and
  /// draws as it would alone.
  Output(std::filesystem::path log_folder, bool mimic_terminals);
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output() { stop(); }

  /// Returns what the rank should have as `fd`, its standard output or error.
  Descriptor connect(int rank, int fd);
  void start();
  /// Copies what is left. Call it once the ranks have ended.
  void finish();
  /// Appends to the rank's file, if it has one. From outside, call it only after `finish`.
  void log(int rank, std::string_view text);
  /// Valid after `finish`.
  std::vector<std::string> last_lines(int rank) const;

 private:
  struct Stream {
    int rank = 0;
    int target = -1;
    bool to_terminal = false;
    Descriptor reader;
    std::string pending;
    Clock::time_point last_read;
    /// The unfinished line, kept for `last_lines`.
    std::string line;
  };

  void stop();
  void copy_until_stopped();
  /// Returns how many bytes there were.
  std::size_t read_from(Stream& stream);
  void emit(Stream& stream, std::size_t size);
  void remember(Stream& stream, std::string_view text);
  void write_to(int target, std::string_view text);
  const Stream*& open_line(int target);

  std::deque<Stream> streams_;
  std::filesystem::path log_folder_;
  bool mimics_terminals_;
  /// By rank.
  std::map<int, Descriptor> logs_;
  std::map<int, std::deque<std::string>> tails_;
  /// For standard output and error: the stream whose line is unfinished there, if any.
  std::array<const Stream*, 2> open_lines_{};
  bool targets_are_one_ = false;
  bool warned_ = false;
  Pipe stop_;
  std::thread thread_;
};

}  // namespace muster::launcher

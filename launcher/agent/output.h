#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "launcher/platform/events.h"
#include "launcher/platform/pipe.h"

namespace muster::launcher {

/// Opens a rank's file for appending, and makes its folder. Throws the cause if it cannot.
Descriptor open_log(const std::filesystem::path& folder, int rank);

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
  ~Output();

  /// Returns what the rank should have as `fd`, its standard output or error.
  Descriptor connect(int rank, int fd);
  void start();
  /// Has what is left copied. Call it once the ranks have ended, and `update` until that is done.
  void finish();
  /// For a job that must end. From now on, a reader that has gone or that holds up a write for a
  /// second loses the rest, so that it can keep neither the ranks from saving nor us from ending.
  void hurry() { is_hurried_ = true; }
  bool is_hurried() const { return is_hurried_; }

  void watch(Events& events) const;
  /// Call it after each wait. Returns true once all is done.
  bool update();
  /// Whether a write is waiting for its reader.
  bool is_held_up() const { return time_in_write() > StallTimer::kRound; }
  /// Whether a write is under way, or has just been.
  bool is_busy() const;

  // For when all is done.

  /// Appends to the rank's file, if it has one.
  void log(int rank, std::string_view text);
  std::vector<std::string> last_lines(int rank) const;
  /// What could not be written, and why. Empty if all was.
  const std::string& loss() const { return loss_; }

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

  void copy_until_stopped();
  void copy_the_rest();
  /// Returns how many bytes there were.
  std::size_t read_from(Stream& stream);
  void emit(Stream& stream, std::size_t size);
  void remember(Stream& stream, std::string_view text);
  void write_to(int target, std::string_view text);
  /// Returns false if the rest of the text cannot be written.
  bool write_some(int target, std::string_view& text);
  void close_streams_to(int target);
  void note_loss(int target, const std::string& cause);
  Seconds time_in_write() const;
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
  /// The targets that get no more.
  std::set<int> given_up_;
  std::string loss_;

  std::atomic<bool> is_hurried_ = false;
  std::atomic<bool> is_writing_ = false;
  /// When the last write began, or ended if it has.
  std::atomic<Clock::time_point> written_at_{Clock::time_point()};
  std::atomic<bool> is_done_ = false;
  Pipe stop_ = make_pipe();
  Pipe done_ = make_pipe();
  std::thread thread_;
};

}  // namespace muster::launcher

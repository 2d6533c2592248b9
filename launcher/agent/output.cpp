#include "launcher/agent/output.h"

#include <poll.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>

#include <algorithm>
#include <cstdlib>

namespace muster::launcher {
namespace {

constexpr std::size_t kTailLines = 10;
constexpr std::size_t kTailLineBytes = 500;
/// A longer line is passed on in parts, so that output without line ends cannot fill the memory.
constexpr std::size_t kLongestLineBytes = std::size_t{16} << 20;
/// More than a pipe holds. It bounds the last read, which a rank's stray child could keep feeding.
constexpr std::size_t kMaxLeftoverBytes = std::size_t{2} << 20;
/// On a terminal, an unfinished line (a prompt, a progress bar) is shown after this pause.
constexpr std::chrono::milliseconds kPromptDelay{100};
/// Sent to the thread, it gives up the write that is under way.
constexpr int kGiveUpSignal = SIGURG;
constexpr Seconds kLongestHurriedWrite{1};
constexpr Seconds kHurriedRound{0.05};

void copy_window_size(int from, const Descriptor& to) {
  if (winsize size{}; ::ioctl(from, TIOCGWINSZ, &size) == 0) ::ioctl(to.get(), TIOCSWINSZ, &size);
}

std::filesystem::path log_path(const std::filesystem::path& folder, int rank) {
  return folder / fmt::format("rank-{}.log", rank);
}

Pipe make_terminal_like(int fd) {
  Descriptor reader(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  // With no terminal to be had, the rank loses nothing but its animations.
  if (!reader || ::unlockpt(reader.get()) != 0) return make_pipe();
  Descriptor writer(::open(::ptsname(reader.get()), O_WRONLY | O_NOCTTY | O_CLOEXEC));
  if (!writer) return make_pipe();
  if (termios mode{}; ::tcgetattr(writer.get(), &mode) == 0) {
    ::cfmakeraw(&mode);
    ::tcsetattr(writer.get(), TCSANOW, &mode);
  }
  copy_window_size(fd, reader);
  return {std::move(reader), std::move(writer)};
}

bool same_file(int first, int second) {
  struct stat a{};
  struct stat b{};
  return ::fstat(first, &a) == 0 && ::fstat(second, &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

}  // namespace

Descriptor open_log(const std::filesystem::path& folder, int rank) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) {
    fail("cannot write to {}, because that folder cannot be made: {}; check --log-dir",
         folder.string(), error.message());
  }
  const std::filesystem::path path = log_path(folder, rank);
  Descriptor log(
      ::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0600));
  if (!log) fail("cannot write {}: {}; check --log-dir", path.string(), errno_text());
  return log;
}

Output::Output(std::filesystem::path log_folder, bool mimic_terminals)
    : log_folder_(std::move(log_folder)),
      mimics_terminals_(mimic_terminals),
      targets_are_one_(same_file(STDOUT_FILENO, STDERR_FILENO)) {}

Output::~Output() {
  if (!thread_.joinable()) return;
  hurry();
  finish();
  while (!update()) std::this_thread::sleep_for(kHurriedRound);
}

Descriptor Output::connect(int rank, int fd) {
  const bool terminal = mimics_terminals_ && ::isatty(fd) == 1;
  Pipe pipe = terminal ? make_terminal_like(fd) : make_pipe();
  ::fcntl(pipe.reader.get(), F_SETFL, O_NONBLOCK);
  streams_.push_back(
      {.rank = rank, .target = fd, .to_terminal = terminal, .reader = std::move(pipe.reader)});
  tails_.try_emplace(rank);
  if (!log_folder_.empty() && !logs_.contains(rank)) logs_[rank] = open_log(log_folder_, rank);
  return std::move(pipe.writer);
}

void Output::start() {
  thread_ = std::thread([this] {
    make_interrupting(kGiveUpSignal);
    copy_until_stopped();
    copy_the_rest();
    is_done_ = true;
    done_.writer.close();
  });
}

void Output::finish() { stop_.writer.close(); }

void Output::watch(Events& events) const {
  events.wake_for(done_.reader.get());
  if (is_hurried_) events.wake_at(from_now(kHurriedRound));
}

bool Output::update() {
  if (is_done_) {
    if (thread_.joinable()) thread_.join();
    return true;
  }
  if (is_hurried_ && time_in_write() > kLongestHurriedWrite) {
    ::pthread_kill(thread_.native_handle(), kGiveUpSignal);
  }
  return false;
}

bool Output::is_busy() const {
  return is_writing_ || Clock::now() - written_at_.load() < StallTimer::kRound;
}

Seconds Output::time_in_write() const {
  return is_writing_ ? Seconds(Clock::now() - written_at_.load()) : Seconds(0);
}

void Output::copy_the_rest() {
  for (Stream& stream : streams_) {
    for (std::size_t total = 0; stream.reader && total < kMaxLeftoverBytes;) {
      const std::size_t size = read_from(stream);
      if (size == 0) break;
      total += size;
    }
    emit(stream, stream.pending.size());
    if (!stream.line.empty()) remember(stream, "\n");
  }
  if (open_line(STDERR_FILENO) != nullptr) write_to(STDERR_FILENO, "\n");
}

void Output::log(int rank, std::string_view text) {
  if (const auto file = logs_.find(rank); file != logs_.end()) write_to(file->second.get(), text);
}

std::vector<std::string> Output::last_lines(int rank) const {
  const auto& tail = tails_.at(rank);
  return {tail.begin(), tail.end()};
}

void Output::copy_until_stopped() {
  const auto has_prompt = [](const Stream& s) { return s.to_terminal && !s.pending.empty(); };
  std::vector<pollfd> watched;
  do {
    watched.clear();
    for (const Stream& stream : streams_) watched.push_back({stream.reader.get(), POLLIN, 0});
    watched.push_back({stop_.reader.get(), POLLIN, 0});
    const bool timed = std::ranges::any_of(streams_, has_prompt);
    ::poll(watched.data(), watched.size(), timed ? static_cast<int>(kPromptDelay.count()) : -1);
    for (std::size_t i = 0; i < streams_.size(); ++i) {
      Stream& stream = streams_[i];
      if (watched[i].revents != 0 && stream.reader) read_from(stream);
      if (has_prompt(stream) && Clock::now() - stream.last_read >= kPromptDelay) {
        emit(stream, stream.pending.size());
      }
    }
  } while (watched.back().revents == 0);
}

std::size_t Output::read_from(Stream& stream) {
  std::array<char, std::size_t{1} << 16> buffer;
  const ssize_t count = ::read(stream.reader.get(), buffer.data(), buffer.size());
  if (count <= 0) {
    if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
      stream.reader.close();
      emit(stream, stream.pending.size());
    }
    return 0;
  }
  // It may have been resized.
  if (stream.to_terminal) copy_window_size(stream.target, stream.reader);
  const std::string_view text(buffer.data(), static_cast<std::size_t>(count));
  const std::size_t held = stream.pending.size();
  stream.pending += text;
  stream.last_read = Clock::now();
  if (const auto end = text.find_last_of("\r\n"); end != std::string_view::npos) {
    emit(stream, held + end + 1);
  } else if (stream.pending.size() > kLongestLineBytes) {
    emit(stream, stream.pending.size());
  }
  return text.size();
}

void Output::emit(Stream& stream, std::size_t size) {
  if (size == 0) return;
  const std::string_view text(stream.pending.data(), size);
  const Stream*& open = open_line(stream.target);
  if (open != nullptr && open->rank != stream.rank) write_to(stream.target, "\n");
  write_to(stream.target, text);
  log(stream.rank, text);
  open = text.back() == '\n' ? nullptr : &stream;
  remember(stream, text);
  stream.pending.erase(0, size);
}

void Output::remember(Stream& stream, std::string_view text) {
  auto& tail = tails_[stream.rank];
  for (const char c : text) {
    if (c == '\n') {
      if (stream.line.ends_with('\r')) stream.line.pop_back();
      tail.push_back(std::exchange(stream.line, {}));
      if (tail.size() > kTailLines) tail.pop_front();
      continue;
    }
    if (c != '\r' && stream.line.ends_with('\r')) stream.line.clear();  // A redrawn line.
    if (c == '\r' ? !stream.line.ends_with('\r') : stream.line.size() < kTailLineBytes) {
      stream.line += c;
    }
  }
}

void Output::write_to(int target, std::string_view text) {
  if (given_up_.contains(target)) return;
  written_at_ = Clock::now();
  is_writing_ = true;
  while (write_some(target, text) && !text.empty()) {
    if (!is_hurried_ || time_in_write() <= kLongestHurriedWrite) continue;
    given_up_.insert(target);
    if (targets_are_one_ && target <= STDERR_FILENO) {
      given_up_.insert({STDOUT_FILENO, STDERR_FILENO});
    }
    note_loss(target, "it was not being read, and the job had to end");
    break;
  }
  written_at_ = Clock::now();
  is_writing_ = false;
}

bool Output::write_some(int target, std::string_view& text) {
  const ssize_t count = ::write(target, text.data(), text.size());
  if (count >= 0) {
    text.remove_prefix(static_cast<std::size_t>(count));
  } else if (errno == EAGAIN) {
    pollfd writable{target, POLLOUT, 0};
    ::poll(&writable, 1, -1);
  } else if (errno == EPIPE) {
    close_streams_to(target);
    return false;
  } else if (errno != EINTR) {
    // A full disk is no reason to end a long run. Its status will tell of the loss.
    const bool is_first = loss_.empty();
    note_loss(target, errno_text());
    if (is_first) write_to(STDERR_FILENO, fmt::format("muster: {}; the job goes on\n", loss_));
    return false;
  }
  return true;
}

// The ranks then meet the closed pipe themselves, as they would without a launcher. But Ctrl-C
// ends a reader such as `tee` too, and that must not kill ranks which are about to save.
void Output::close_streams_to(int target) {
  constexpr std::chrono::milliseconds kTimeToLearnOfIt{200};
  given_up_.insert(target);
  if (!is_hurried_) std::this_thread::sleep_for(kTimeToLearnOfIt);
  if (is_hurried_) return;
  for (Stream& stream : streams_) {
    if (stream.target == target) stream.reader.close();
  }
}

void Output::note_loss(int target, const std::string& cause) {
  if (!loss_.empty()) return;
  std::string place = target == STDOUT_FILENO ? "standard output" : "standard error";
  for (const auto& [rank, file] : logs_) {
    if (file.get() == target) place = log_path(log_folder_, rank).string();
  }
  loss_ = fmt::format("output for {} was lost: {}", place, cause);
}

const Output::Stream*& Output::open_line(int target) {
  return open_lines_[targets_are_one_ || target == STDOUT_FILENO ? 0 : 1];
}

}  // namespace muster::launcher

#include "launcher/output.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>

#include <algorithm>
#include <cstdlib>
#include <tuple>

namespace muster::launcher {
namespace {

constexpr std::size_t kTailLines = 10;
constexpr std::size_t kTailLineBytes = 500;
/// A longer line is passed on in parts, so that output without line ends cannot fill the memory.
constexpr std::size_t kLongestLineBytes = std::size_t{16} << 20;
/// More than a pipe holds. It bounds the last read, which a rank's stray child could keep feeding.
constexpr std::size_t kMostLeftoverBytes = std::size_t{2} << 20;
/// On a terminal, an unfinished line (a prompt, a progress bar) is shown after this pause.
constexpr std::chrono::milliseconds kPromptDelay{100};

void copy_window_size(int from, const Descriptor& to) {
  if (winsize size{}; ::ioctl(from, TIOCGWINSZ, &size) == 0) ::ioctl(to.get(), TIOCSWINSZ, &size);
}

Descriptor open_log(const std::filesystem::path& folder, int rank) {
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::filesystem::path path = folder / fmt::format("rank-{}.log", rank);
  Descriptor log(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (!log) fail("cannot write {}: {}; check --log-dir", path.string(), errno_text());
  return log;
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

Output::Output(std::filesystem::path log_folder, bool mimic_terminals)
    : log_folder_(std::move(log_folder)),
      mimics_terminals_(mimic_terminals),
      targets_are_one_(same_file(STDOUT_FILENO, STDERR_FILENO)),
      stop_(make_pipe()) {}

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
  thread_ = std::thread([this] { copy_until_stopped(); });
}

void Output::stop() {
  stop_.writer.close();
  if (thread_.joinable()) thread_.join();
}

void Output::finish() {
  stop();
  for (Stream& stream : streams_) {
    for (std::size_t total = 0; stream.reader && total < kMostLeftoverBytes;) {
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
  while (!text.empty()) {
    const ssize_t count = ::write(target, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno == EAGAIN) {
      pollfd writable{target, POLLOUT, 0};
      ::poll(&writable, 1, -1);
    } else if (errno == EPIPE) {
      // The ranks then meet the closed pipe themselves, as they would without a launcher.
      for (Stream& stream : streams_) {
        if (stream.target == target) stream.reader.close();
      }
      return;
    } else if (errno != EINTR) {
      // A log on a full disk is no reason to end a long run.
      if (!std::exchange(warned_, true)) {
        const auto warning = fmt::format("muster: output is being lost: {}\n", errno_text());
        std::ignore = ::write(STDERR_FILENO, warning.data(), warning.size());
      }
      return;
    }
  }
}

const Output::Stream*& Output::open_line(int target) {
  return open_lines_[targets_are_one_ || target == STDOUT_FILENO ? 0 : 1];
}

}  // namespace muster::launcher

#include "launcher/cli/terminal.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <iostream>

#include "base/fail.h"

namespace muster::cli {
namespace {

constexpr std::string_view kShowCursor = "\x1b[?25h";
constexpr std::array kEndingSignals = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};

constexpr char control(char letter) { return static_cast<char>(letter - '@'); }

// Signal handlers need them.
termios found_mode;
termios key_mode;
std::array<sighandler_t, kEndingSignals.size()> found_handlers;

void restore(std::string_view last_words) {
  ::tcsetattr(STDIN_FILENO, TCSANOW, &found_mode);
  for (const std::string_view text : {kShowCursor, last_words}) {
    if (::write(STDOUT_FILENO, text.data(), text.size()) < 0) return;
  }
}

void restore_and_end(int signal) {
  restore("\nStopped; nothing was saved.\n");
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

/// Empty at the end of the input, or if nothing comes in time. -1 waits for ever.
std::optional<char> read_byte(int milliseconds) {
  pollfd input{STDIN_FILENO, POLLIN, 0};
  char byte = 0;
  if (::poll(&input, 1, milliseconds) == 1 && ::read(STDIN_FILENO, &byte, 1) == 1) return byte;
  return std::nullopt;
}

/// Reads what follows an Escape: `[` or `O`, any parameters, and a letter.
Key read_sequence() {
  constexpr int kMilliseconds = 100;
  std::optional<char> byte = read_byte(kMilliseconds);
  if (byte != '[' && byte != 'O') return {};
  do {
    byte = read_byte(kMilliseconds);
  } while (byte && *byte < '@');
  if (byte == 'A') return {Key::Kind::kUp};
  return byte == 'B' ? Key{Key::Kind::kDown} : Key{};
}

}  // namespace

Terminal::Terminal() {
  if (::tcgetattr(STDIN_FILENO, &found_mode) != 0) {
    fail("cannot use the terminal: {}", errno_text());
  }
  for (std::size_t i = 0; i < kEndingSignals.size(); ++i) {
    found_handlers[i] = std::signal(kEndingSignals[i], restore_and_end);
  }
  key_mode = found_mode;
  key_mode.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO | ISIG | IEXTEN);
  key_mode.c_cc[VMIN] = 1;
  key_mode.c_cc[VTIME] = 0;
  ::tcsetattr(STDIN_FILENO, TCSANOW, &key_mode);
}

Terminal::~Terminal() {
  std::cout.flush();
  restore("");
  for (std::size_t i = 0; i < kEndingSignals.size(); ++i) {
    std::signal(kEndingSignals[i], found_handlers[i]);
  }
}

Key Terminal::read_key() const {
  using enum Key::Kind;
  std::cout.flush();
  const char byte = read_byte(-1).value_or(control('D'));
  switch (byte) {
    case '\r':
    case '\n':
      return {kEnter};
    case '\x1b':
      return read_sequence();
    case '\x7f':
    case '\b':
      return {kErase};
    case control('U'):
      return {kEraseLine};
    case control('D'):
      return {kEnd};
    case control('C'):
      std::raise(SIGINT);
      return {};
    case control('Z'):
      restore("");
      ::kill(0, SIGTSTP);
      ::tcsetattr(STDIN_FILENO, TCSANOW, &key_mode);
      return {};
    default:
      return static_cast<unsigned char>(byte) < ' ' ? Key{} : Key{kByte, byte};
  }
}

std::size_t Terminal::width() const {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void Terminal::show_cursor(bool is_shown) const {
  std::cout << (is_shown ? kShowCursor : "\x1b[?25l");
}

}  // namespace muster::cli

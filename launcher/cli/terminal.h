#pragma once

#include <optional>
#include <string>

namespace muster::cli {

/// One press.
struct Key {
  enum class Kind : std::uint8_t { kByte, kEnter, kUp, kDown, kErase, kEraseLine, kEnd, kOther };

  Kind kind = Kind::kOther;
  char byte = 0;
};

/// While this lives, keys arrive one by one and without echo. The terminal is restored on
/// destruction, and before any signal ends or suspends the process. There can be one at a time.
class Terminal {
 public:
  Terminal();
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal();

  /// Ctrl-C ends the process, as it would anywhere.
  Key read_key() const;
  std::size_t width() const;
  void show_cursor(bool is_shown) const;
};

}  // namespace muster::cli

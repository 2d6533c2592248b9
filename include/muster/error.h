#pragma once

#include <stdexcept>

namespace muster {

/// What Muster throws. The message is written for the person who runs the program: it names the
/// thing, the values and the remedy, and holds no stack dump. Touching the memory of a
/// sharded or offloaded weight directly is refused through LibTorch, as a `c10::Error`.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace muster

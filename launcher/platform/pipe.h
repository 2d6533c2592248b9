#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "base/descriptor.h"
#include "base/fail.h"

namespace muster::launcher {

struct Pipe {
  Descriptor reader;
  Descriptor writer;
};

inline Pipe make_pipe(int flags = 0) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC | flags) != 0) {
    fail("cannot make a pipe: {}. Each rank needs three; see `ulimit -n`", errno_text());
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

}  // namespace muster::launcher

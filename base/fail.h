#pragma once

#include <fmt/format.h>
#include <muster/error.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "base/abridged.h"

namespace muster {

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(abridged(fmt::format(message, std::forward<Args>(args)...)));
}

inline std::string errno_text(int code = errno) { return std::generic_category().message(code); }

}  // namespace muster

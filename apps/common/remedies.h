#pragma once

#include <functional>

namespace muster::apps {

/// Like `muster::run`. Where an error of the library ends in advice for the author of a program,
/// that is replaced by advice for someone who has only flags and files.
[[nodiscard]] int run_program(const std::function<void()>& body) noexcept;

}  // namespace muster::apps

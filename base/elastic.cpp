#include "base/elastic.h"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <sstream>

#include "base/error_channel.h"
#include "base/text.h"

namespace muster::elastic {

std::string Generation::text() const { return fmt::format("{}-{}-{}", job, term, restarts); }

std::optional<Generation> Generation::parse(const std::string& text) {
  std::string words = text;
  std::ranges::replace(words, '-', ' ');
  Generation read;
  if (std::istringstream(words) >> read.job >> read.term >> read.restarts) return read;
  return std::nullopt;
}

std::optional<Generation> Generation::of_this_process() {
  return parse(environment_variable(kGenerationVariable).value_or(""));
}

bool is_asked_to_regroup() {
  pollfd pipe{error_channel::inherited_pipe(kRegroupVariable), POLLIN, 0};
  return pipe.fd >= 0 && ::poll(&pipe, 1, 0) > 0 && (pipe.revents & POLLIN) != 0;
}

}  // namespace muster::elastic

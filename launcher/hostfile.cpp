#include "launcher/hostfile.h"

#include <algorithm>
#include <regex>
#include <sstream>

#include "settings/fail.h"
#include "settings/text.h"

namespace muster::launcher {
namespace {

/// Empty for a line with nothing but a comment. Throws without naming the place.
std::optional<Host> parse_host_line(std::string line) {
  constexpr std::size_t kLongestLine = 1000;
  static const std::regex form(
      R"(\s*(\w[\w.@-]*)(?::(\d{1,5}))?(?:\s+(?:slots|cpu|count)\s*=\s*(\d{1,5}))?)"
      R"((?:\s+max[-_]slots\s*=\s*(\d{1,5}))?\s*)",
      std::regex::icase);
  line.erase(std::min(line.find('#'), line.size()));
  line.erase(line.find_last_not_of(" \t") + 1);
  if (line.empty()) return std::nullopt;
  std::smatch parts;
  if (line.size() > kLongestLine || !std::regex_match(line, parts, form)) {
    fail("'{:.80}' is not NAME, NAME slots=N or NAME:N", line);
  }
  Host host{.name = parts[1]};
  for (const std::size_t count : {4, 2, 3}) {
    if (parts[count].matched) host.slots = std::stoi(parts[count]);
  }
  return host;
}

}  // namespace

std::vector<Host> read_hostfile(const std::filesystem::path& file) {
  std::istringstream stream(read_text_file(file, "hostfile", 4096));
  std::vector<Host> hosts;
  int number = 0;
  for (std::string line; std::getline(stream, line);) {
    ++number;
    std::optional<Host> host;
    try {
      host = parse_host_line(line);
    } catch (const Error& error) {
      fail("{}, line {}: {}", file.string(), number, error.what());
    }
    if (!host || host->slots == 0) continue;
    if (const auto known = std::ranges::find(hosts, host->name, &Host::name);
        known != hosts.end()) {
      known->slots = known->slots.value_or(1) + host->slots.value_or(1);
    } else {
      hosts.push_back(*host);
    }
  }
  if (hosts.empty()) fail("the hostfile {} names no machine; list one on each line", file.string());
  return hosts;
}

}  // namespace muster::launcher

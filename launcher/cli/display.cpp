#include "launcher/cli/display.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "base/abridged.h"
#include "base/text.h"

namespace muster::cli {
namespace {

std::string source_text(const configuration::Origin& origin) {
  using enum configuration::Level;
  // A flag may have named it.
  switch (origin.file.empty() ? origin.level : kFile) {
    case kFlag:
      return "flag " + origin.name;
    case kEnvironment:
      return "environment " + origin.name;
    case kFile:
      return "file: " + origin.describe();
    default:
      return "default";
  }
}

}  // namespace

bool has_screen() { return ::isatty(STDOUT_FILENO) == 1 && environment_variable("TERM") != "dumb"; }

std::string styled(Style style, const std::string& text) {
  if (!has_screen() || environment_variable("NO_COLOR")) return text;
  return fmt::format("\x1b[{}m{}\x1b[0m", static_cast<int>(style), text);
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string gpus_text(const launcher::Hardware& hardware) {
  std::map<std::string, int> kinds;
  for (const launcher::Gpu& gpu : hardware.gpus) {
    ++kinds[gpu.name + (gpu.memory_bytes > 0 ? " (" + size_text(gpu.memory_bytes) + ")" : "")];
  }
  std::vector<std::string> parts;
  parts.reserve(kinds.size());
  for (const auto& [kind, count] : kinds) parts.push_back(fmt::format("{} x {}", count, kind));
  std::string text = parts.empty() ? "no GPU" : fmt::to_string(fmt::join(parts, ", "));
  if (!hardware.gpu_trouble.empty()) text += " (" + hardware.gpu_trouble + ")";
  return text;
}

TextRows setting_rows(const configuration::Resolution& resolution, bool with_defaults) {
  TextRows rows;
  for (const Setting& setting : setting_table()) {
    const auto given = resolution.given.find(setting.name);
    const bool is_given = given != resolution.given.end();
    if (!is_given && !with_defaults) continue;
    const std::string value = setting.print(resolution.settings);
    rows.push_back({setting.name, value.empty() ? "-" : value,
                    source_text(is_given ? given->second.origin : configuration::Origin{})});
  }
  return rows;
}

void tell(const std::string& message) {
  std::cerr << "muster: " + abridged(printable(message)) + "\n";
}

}  // namespace muster::cli

#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace muster::launcher {

struct Host {
  /// As mpirun takes it, perhaps with `user@`.
  std::string name;
  /// How many ranks it takes, if that was said.
  std::optional<int> slots;

  std::string without_user() const { return name.substr(name.find('@') + 1); }
  bool operator==(const Host&) const = default;
};

/// Reads lines of `NAME`, `NAME slots=N` or `NAME:N`. A name that comes again adds its slots.
std::vector<Host> read_hostfile(const std::filesystem::path& file);

}  // namespace muster::launcher

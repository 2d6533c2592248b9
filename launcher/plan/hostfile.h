#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace muster::launcher {

struct Host {
  /// As ssh takes it, perhaps with `user@`.
  std::string name;
  /// How many ranks it takes, if that was said.
  std::optional<int> slots;
  /// How many it takes at most, when ranks are shared equally.
  std::optional<int> max_slots;
  /// That of ssh.
  std::optional<int> port;

  std::string without_user() const { return name.substr(name.find('@') + 1); }
  bool operator==(const Host&) const = default;
};

/// Reads a hostfile of Open MPI, and `NAME:N` too. A machine that comes again adds its slots.
std::vector<Host> read_hostfile(const std::filesystem::path& file);

/// The hostfile with which mpirun gives each host exactly its slots.
std::string print_hostfile(const std::vector<Host>& hosts);

}  // namespace muster::launcher

#pragma once

#include <cstddef>
#include <string>

#include "base/descriptor.h"

// Files that are only in memory, and that the processes of one user share through /proc.
namespace muster::core {

/// Empty if that fails, with `errno` set.
Descriptor create_memory_file(const std::string& name, std::size_t bytes);

/// Empty if that fails, with `errno` set: to `EINVAL` if `path` leads to anything but this user's
/// memory file of that name. The path has come over the network, and the caller is about to write.
Descriptor open_memory_file(const std::string& path, const std::string& name);

}  // namespace muster::core

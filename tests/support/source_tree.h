#pragma once

#include <stdexcept>

#include "tests/support/subprocess.h"

namespace muster::test {

/// A file of the checkout that this was built from. The path is not compiled in, so that ccache
/// serves other checkouts too.
inline std::string source_file(const std::string& name) {
  const std::filesystem::path build = std::filesystem::path(program("muster")).parent_path() / "..";
  const std::string label = "muster_SOURCE_DIR:STATIC=";
  for (const std::string& line : lines_of(read_file(build / "CMakeCache.txt"))) {
    if (line.starts_with(label)) return line.substr(label.size()) + "/" + name;
  }
  throw std::runtime_error("the build folder does not say where its sources are");
}

}  // namespace muster::test

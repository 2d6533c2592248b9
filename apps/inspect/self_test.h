#pragma once

#include <string>

namespace muster::inspect {

/// What the parts of the test's model are called, for the settings that take names.
struct ModelNames {
  std::string block_class;
  std::string head_path;
};

/// One rank of `muster test`. Rank 0 prints the results of all, and all throw if one is wrong.
void run_self_test(const ModelNames& names);

}  // namespace muster::inspect
